//! Every JVM reads `JAVA_TOOL_OPTIONS`, which names the agent. That writes Byteman's rules as classes are loaded.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Variable, prepend, publish, validate_patterns};

/// Built by `scripts/build-java`, so that nmz can be built and used without a JDK.
const AGENT: &[u8] = include_bytes!("../java/agent.jar");
const DEBIAN_S_BYTEMAN: &str = "/usr/share/java/byteman.jar";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { methods = [\"com.example.Stock\"] }")]
pub struct Java {
    /// Patterns of `package.Class.method`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub methods: Vec<String>,
    /// The user's own Byteman scripts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub byteman: Vec<PathBuf>,
}

impl Java {
    pub fn validate(&self, base: &Path) -> Result<()> {
        ensure!(
            !self.methods.is_empty() || !self.byteman.is_empty(),
            "name some `methods` or `byteman` files"
        );
        validate_patterns(&self.methods)?;
        self.scripts(base).try_for_each(|script| script.map(drop))?;
        find_byteman().map(drop)
    }

    fn scripts(&self, base: &Path) -> impl Iterator<Item = Result<String>> {
        self.byteman.iter().map(|path| {
            let text = fs::read_to_string(base.join(path));
            let text = text.with_context(|| format!("cannot read {}", path.display()))?;
            Ok(format!("{}\n{}", path.display(), text.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
        })
    }

    pub(crate) fn install(&self, folder: &Path, base: &Path) -> Result<Variable> {
        let jar = folder.join("agent.jar");
        publish(&jar, AGENT)?;
        publish(&folder.join("methods"), self.methods.join("\n"))?;
        // Each begins with a line that holds its name.
        for (index, script) in self.scripts(base).enumerate() {
            publish(&folder.join(format!("{index}.btm")), script?)?;
        }
        // On the boot class path, classes of any loader can reach both.
        let (jar, byteman) = (jar.display(), find_byteman()?);
        let options = format!(r#""-Xbootclasspath/a:{}:{jar}" "-javaagent:{jar}""#, byteman.display());
        Ok(prepend("JAVA_TOOL_OPTIONS", options.into(), " "))
    }
}

fn find_byteman() -> Result<PathBuf> {
    let own = std::env::var_os("BYTEMAN_HOME").map(|home| Path::new(&home).join("lib/byteman.jar"));
    let jar = own.unwrap_or(DEBIAN_S_BYTEMAN.into());
    jar.canonicalize().with_context(|| {
        format!("Byteman is not at {}; install libbyteman-java, or set BYTEMAN_HOME", jar.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jar_was_built_from_these_sources() {
        let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/java")).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let sources = Vec::from_iter(paths.filter(|path| path.extension().unwrap() == "java"));
        assert!(!sources.is_empty());
        for path in sources {
            let text = fs::read(&path).unwrap();
            assert!(AGENT.windows(text.len()).any(|part| part == text), "{path:?}: run scripts/build-java");
        }
    }
}
