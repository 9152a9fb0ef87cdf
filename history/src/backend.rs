//! What a folder and a server each provide.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Campaign, CampaignId, Case, Content, Entry, Filter, RunId};

/// All of a run, in the form in which it is stored.
pub(crate) struct Record<'a> {
    pub campaign: &'a Campaign,
    pub entry: Entry,
    /// As JSON.
    pub rules: String,
    /// As gzipped JSON.
    pub trail: Option<Vec<u8>>,
    pub files: Vec<(String, Content<'a>)>,
}

pub struct Receipt {
    /// `None` while the run is on its way to a server.
    pub run: Option<RunId>,
    /// Holds its files, if it did not pass.
    pub folder: PathBuf,
}

/// To add what is there already changes nothing. A run is known by its campaign's key and its attempt.
pub(crate) trait Backend: Send + Sync {
    fn add_campaign(&self, campaign: &Campaign) -> Result<()>;

    /// Those of this name, or else all.
    fn campaigns(&self, name: Option<&str>) -> Result<Vec<(CampaignId, Campaign)>>;

    /// A run appears only once it is whole.
    fn add_runs(&self, records: &[Record<'_>]) -> Result<Vec<Receipt>>;

    /// For a campaign under way, which must not stop for a server that is away.
    fn post_run(&self, record: Record<'_>) -> Result<Receipt> {
        Ok(self.add_runs(&[record])?.remove(0))
    }

    /// The latest first.
    fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>>;

    fn count(&self, filter: &Filter<'_>) -> Result<u64>;

    fn rules(&self, run: RunId) -> Result<String>;

    fn trail(&self, run: RunId) -> Result<Option<Vec<u8>>>;

    /// A folder on this machine with the run's files, which need not exist if there are none.
    fn folder_of(&self, run: RunId) -> Result<PathBuf>;

    fn remove(&self, runs: &[RunId]) -> Result<()>;

    fn recall(&self, topic: &str) -> Result<Option<String>>;

    fn remember(&self, topic: &str, memory: &str) -> Result<()>;

    fn put_case(&self, case: &Case) -> Result<()>;

    /// Those of the campaign with this name, or else all, that have at least this standing.
    fn cases(&self, campaign: Option<&str>, standing: i64) -> Result<Vec<Case>>;

    /// Waits until all that was added has arrived, or `gives_up` says so.
    fn flush(&self, _gives_up: &dyn Fn() -> bool) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn write_files(folder: &Path, files: &[(String, Content<'_>)]) -> io::Result<()> {
    for (name, content) in files {
        fs::create_dir_all(folder)?;
        io::copy(&mut content.open()?, &mut File::create(folder.join(name))?)?;
    }
    Ok(())
}

pub(crate) fn files_in(folder: &Path) -> io::Result<Vec<(String, Content<'static>)>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let file =
        |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), Content::File(entry.path()));
    Ok(entries.into_iter().map(file).collect())
}

/// Makes a folder that git passes over.
pub(crate) fn make_home(folder: &Path) -> io::Result<()> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::write(folder.join(".gitignore"), "*\n")?;
    }
    Ok(())
}
