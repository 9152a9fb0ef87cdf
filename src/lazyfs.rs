//! The named pipe through which tests written for LazyFS ask for power cuts.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use campaign::control::Verb;
use nix::errno::Errno;
use nix::sys::stat::Mode;
use orchestrator_core::Keep;
use sandbox::Launcher;

/// What a pipe holds by default, so that one read ends where a write did.
const PIPE_CAPACITY: usize = 64 << 10;

pub struct Fifo {
    pipe: File,
    /// Set if the pipe was made here, and so is to be removed.
    made: Option<PathBuf>,
}

impl Fifo {
    pub fn open(path: &Path, launcher: &Launcher) -> Result<Self> {
        let place = path.display();
        let made = match nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR) {
            Err(Errno::EEXIST) => None,
            made => made
                .map(|()| Some(path.to_owned()))
                .with_context(|| format!("cannot make the pipe {place}"))?,
        };
        made.iter().try_for_each(|path| launcher.hand_over(path))?;
        let is_pipe = fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo());
        ensure!(is_pipe, "{place} exists and is not a named pipe; choose another path");
        // As one of its writers, the reader sees no end of file between the others.
        let pipe = File::options()
            .read(true)
            .write(true)
            .open(path)
            .with_context(|| format!("cannot open {place}"))?;
        Ok(Self { pipe, made })
    }

    pub fn serve(&self, obey: impl Fn(Verb) + Send + 'static) -> Result<()> {
        let (mut pipe, mut buffer) = (self.pipe.try_clone()?, vec![0; PIPE_CAPACITY]);
        thread::spawn(move || {
            while let Ok(length) = pipe.read(&mut buffer) {
                // Without line breaks, commands from several writers run together.
                let text = String::from_utf8_lossy(&buffer[..length]).replace("lazyfs::", "\nlazyfs::");
                for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
                    match line {
                        "lazyfs::clear-cache" => obey(Verb::PowerLoss(Keep::NONE)),
                        "lazyfs::cache-checkpoint" => obey(Verb::Sync),
                        "lazyfs::unsynced-data-report" => obey(Verb::Status),
                        _ => log::warn!(
                            "ignored {line:?}: the pipe takes lazyfs::clear-cache, lazyfs::cache-checkpoint and \
                             lazyfs::unsynced-data-report"
                        ),
                    }
                }
            }
        });
        Ok(())
    }
}

impl Drop for Fifo {
    fn drop(&mut self) {
        let _ = self.made.as_ref().map(fs::remove_file);
    }
}
