//! Where a store is. A URL may hold a password, so this has no `Debug`, and shows itself without that.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

#[derive(Clone)]
pub enum Location {
    Folder(PathBuf),
    Url(String),
}

impl Location {
    /// The variable that stands in for `--store`. The programs under test do not get it.
    pub const VARIABLE: &str = "NMZ_STORE";

    /// Whether the text looks like a URL for MongoDB, or like `user:password@host`.
    fn may_hold_password(text: &str) -> bool {
        text.split_once(':')
            .is_some_and(|(start, rest)| start.trim().starts_with("mongodb") || rest.contains('@'))
    }
}

impl From<OsString> for Location {
    fn from(text: OsString) -> Self {
        match text.to_string_lossy() {
            // A mistyped one must not become a folder, whose name is shown.
            url if url.contains("://") || Self::may_hold_password(&url) => Self::Url(url.trim().to_owned()),
            _ => Self::Folder(text.into()),
        }
    }
}

/// Splits a URL into its scheme, and its hosts with the database. `None` if it is unclear where a password ends.
pub(crate) fn public_parts(url: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = url.split_once("://")?;
    let (authority, tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let hosts = authority.rfind('@').map_or(0, |at| at + 1);
    let is_host = |host: &str| {
        let port = host.rsplit(']').next().and_then(|end| end.split_once(':'));
        port.is_none_or(|(_, port)| port.parse::<u16>().is_ok())
    };
    (!tail.contains('@') && authority[hosts..].split(',').all(is_host))
        .then(|| (scheme, rest[hosts..].split('?').next().unwrap_or_default()))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Url(url) => match public_parts(url) {
                Some((scheme, place)) => write!(f, "{scheme}://{place}"),
                None => f.write_str("at that URL"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;

    #[test]
    fn no_password_shows_however_it_is_written() {
        let shown = |url: &str| Location::from(OsString::from(url)).to_string();
        assert_eq!(shown("mongodb://me:X@a:1,b/db?proxyPassword=X"), "mongodb://a:1,b/db");
        assert_eq!(shown("mongodb://[::1]:1"), "mongodb://[::1]:1");
        assert!(
            ["mongodb:/me:X@a", "me:X@a", "mongodb://me:X/db"].iter().all(|url| !shown(url).contains('X'))
        );
        let mut dice = Dice::new(1);
        for _ in 0..5000 {
            let pieces = ["X", "@", "/", "?", ":", "&", "%40", "://", "="];
            let password = String::from_iter((0..=dice.below(6)).map(|_| *dice.pick(&pieces).unwrap()));
            for url in [format!("mongodb://me:{password}@host/db"), format!("mongodb://host/?a={password}")] {
                assert!(!shown(&url).contains('X'), "{url}");
            }
        }
    }
}
