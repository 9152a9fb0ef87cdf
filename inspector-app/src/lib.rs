//! Calls, returns and lines as events. An agent inside each Python or Java process reports them, and waits for
//! the answer. The environment attaches the agents, so the program is not changed.

mod conversation;
mod java;
mod python;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use orchestrator_core::Orchestrator;
use parking_lot::Mutex;

pub use self::conversation::Findings;
use self::conversation::Node;
pub use self::java::Java;
pub use self::python::Python;

type Variable = (&'static str, OsString);

pub struct Config<'a> {
    pub java: Option<&'a Java>,
    pub python: Option<&'a Python>,
    /// What relative paths start from.
    pub base: &'a Path,
    /// Is made, and filled with the agents, their settings and their sockets.
    pub folder: PathBuf,
}

pub struct Inspector {
    folder: PathBuf,
    variables: Vec<Variable>,
    orchestrator: Arc<dyn Orchestrator>,
    findings: Arc<Mutex<Findings>>,
}

impl Inspector {
    pub fn start(config: Config<'_>, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let Config { java, python, base, folder } = config;
        ensure!(
            !folder.to_string_lossy().contains([':', '=', '"']),
            "Java and Python cannot load an agent from {}; set TMPDIR to a path without `:`, `=` and `\"`",
            folder.display()
        );
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
        let mut variables = vec![("NMZ_AGENT", folder.clone().into())];
        variables.extend(java.map(|java| java.install(&folder, base)).transpose()?);
        variables.extend(python.map(|python| python.install(&folder)).transpose()?);
        let java_patterns = java.into_iter().flat_map(|java| &java.methods);
        let python_patterns = python.into_iter().flat_map(Python::patterns);
        let unmatched = java_patterns.chain(python_patterns).cloned().collect();
        let findings = Arc::new(Mutex::new(Findings::expecting(unmatched)));
        Ok(Self { folder, variables, orchestrator, findings })
    }

    /// Starts to serve a node, and returns its socket. Only those who can write to that can be its agents.
    pub fn serve(&self, node: &str) -> Result<PathBuf> {
        let socket = self.socket(node);
        let listener = UnixListener::bind(&socket).with_context(|| {
            format!("cannot listen on {}; set TMPDIR to a shorter path", socket.display())
        })?;
        let node = Node::new(node, Arc::clone(&self.orchestrator), Arc::clone(&self.findings));
        thread::spawn(move || node.serve(&listener));
        Ok(socket)
    }

    /// What attaches the agents to a command of this node, and to all that it starts.
    pub fn environment(&self, node: &str) -> impl Iterator<Item = Variable> {
        self.variables.iter().cloned().chain([("NMZ_AGENT_SOCKET", self.socket(node).into())])
    }

    fn socket(&self, node: &str) -> PathBuf {
        self.folder.join(format!("{node}.sock"))
    }

    /// Call it once the program has ended.
    pub fn finish(self) -> Findings {
        std::mem::take(&mut self.findings.lock())
    }
}

/// For any user, whatever the umask.
fn publish(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, content)
        .and_then(|()| fs::set_permissions(path, PermissionsExt::from_mode(0o644)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// What the variable holds already goes after `value`.
fn prepend(name: &'static str, mut value: OsString, separator: &str) -> Variable {
    if let Some(old) = std::env::var_os(name).filter(|old| !old.is_empty()) {
        value.extend([separator.into(), old]);
    }
    (name, value)
}

/// Agents read their patterns a line each.
fn validate_patterns<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Result<()> {
    for pattern in patterns {
        let is_plain =
            !pattern.is_empty() && pattern.trim() == pattern && !pattern.contains(char::is_control);
        ensure!(is_plain, "{pattern:?} is no pattern; write a name such as \"shop.Stock.*\"");
    }
    Ok(())
}
