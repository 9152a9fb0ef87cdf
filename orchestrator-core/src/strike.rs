//! Faults that strike whole nodes or the links between them, and what ends them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::pattern::Renaming;
use crate::words::named_enum;
use crate::{Crash, Glob};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strike {
    pub blow: Blow,
    /// Without it, the node of the event that set it off.
    pub on: Option<Names>,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blow {
    Crash(Crash),
    Pause,
    /// Without `from`, the other side is all other nodes.
    Partition {
        from: Option<Names>,
        way: Option<Way>,
        reject: bool,
    },
    /// Ends every partition.
    Heal,
    /// Brings back nodes that are paused or down.
    Resume,
}

/// How long the outage that a blow causes lasts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Span {
    /// There is none: a crashed node restarts at once.
    Instant,
    For(Duration),
    /// Until something ends it.
    Open,
}

named_enum! {
    /// The one direction that a partition cuts, as the struck side sees it.
    Way {
        In = "in",
        Out = "out",
    }
}

impl Span {
    /// `awaits` says that an event or a command will end it.
    pub fn of(blow: &Blow, time: Option<Duration>, awaits: bool) -> Self {
        let is_open = awaits || matches!(blow, Blow::Pause | Blow::Partition { .. });
        time.map_or(if is_open { Self::Open } else { Self::Instant }, Self::For)
    }
}

impl Strike {
    /// Whether it names whom it strikes, and no side is a [`Group`].
    pub fn needs_no_nodes(&self) -> bool {
        let from = if let Blow::Partition { from, .. } = &self.blow { from.as_ref() } else { None };
        self.on.is_some() && !self.on.iter().chain(from).any(Names::has_group)
    }
}

/// Cut links. Whoever is on neither side reaches both.
#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub on: Names,
    pub from: Names,
    pub way: Option<Way>,
    /// Senders are told, and not left to time out.
    pub reject: bool,
}

impl Partition {
    /// Each end goes by its host's name and by its process's.
    pub fn cuts(&self, sender: [&str; 2], receiver: [&str; 2]) -> bool {
        let among = |names: &Names, end: [&str; 2]| end.iter().any(|name| names.matches(name));
        let parts = |inside, outside| {
            among(&self.on, inside) && !among(&self.on, outside) && among(&self.from, outside)
        };
        (self.way != Some(Way::In) && parts(sender, receiver))
            || (self.way != Some(Way::Out) && parts(receiver, sender))
    }
}

named_enum! {
    /// Nodes chosen by their number. The event's node is the first to be counted.
    Group {
        All = "all",
        Majority = "majority",
        Minority = "minority",
        /// All but the event's node.
        Others = "others",
    }
}

/// Patterns for names, and [`Group`]s. One of them needs no brackets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Names(Vec<Glob>);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a name in quotes, or a list of names")]
enum Written {
    One(Glob),
    Several(Vec<Glob>),
}

impl TryFrom<Written> for Names {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::One(name) => Ok(Self(vec![name])),
            Written::Several(names) if names.is_empty() => Err("the list is empty; name a node"),
            Written::Several(names) => Ok(Self(names)),
        }
    }
}

impl From<Names> for Written {
    fn from(Names(mut names): Names) -> Self {
        if names.len() == 1 { Self::One(names.remove(0)) } else { Self::Several(names) }
    }
}

impl<S: ToString> FromIterator<S> for Names {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        Self(names.into_iter().map(|name| name.to_string().into()).collect())
    }
}

impl Names {
    pub fn one(name: impl ToString) -> Self {
        Self::from_iter([name])
    }

    /// A pattern that every name matches.
    pub fn everyone() -> Self {
        Self::one("*")
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }

    /// Those that are no group.
    pub fn patterns(&self) -> impl Iterator<Item = &Glob> {
        self.0.iter().filter(|name| group(name).is_none())
    }

    pub(crate) fn rename(&mut self, names: &Renaming<'_>) {
        self.0.iter_mut().for_each(|name| name.rename(names));
    }

    fn has_group(&self) -> bool {
        self.0.iter().any(|name| group(name).is_some())
    }

    /// Spells the groups out. They count on from `origin`, or else from the first of `nodes`.
    pub fn among(&self, nodes: &[String], origin: Option<&str>) -> Self {
        let first = nodes.iter().position(|node| Some(node.as_str()) == origin);
        let members = |group| {
            let (skipped, size) = match group {
                Group::All => (0, nodes.len()),
                Group::Majority => (0, nodes.len() / 2 + 1),
                Group::Minority => (0, (nodes.len().saturating_sub(1) / 2).max(1)),
                Group::Others => (usize::from(first.is_some()), nodes.len()),
            };
            nodes.iter().cycle().skip(first.unwrap_or(0)).take(size).skip(skipped)
        };
        let members = self.0.iter().filter_map(group).flat_map(members).map(|node| node.to_string().into());
        Self(self.patterns().cloned().chain(members).collect())
    }
}

fn group(name: &Glob) -> Option<Group> {
    name.to_string().parse().ok()
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |name: &Glob| match (group(name), name.to_string()) {
            (Some(Group::All), _) => "all nodes".to_owned(),
            (Some(Group::Others), _) => "the other nodes".to_owned(),
            (Some(group), _) => format!("a {group}"),
            (None, text) if text == "*" => "everyone".to_owned(),
            (None, text) => text,
        };
        match &self.0.iter().map(spell).collect::<Vec<_>>()[..] {
            [] => f.write_str("nobody"),
            [only] => f.write_str(only),
            [most @ .., last] => write!(f, "{} and {last}", most.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_count_on_from_the_node_of_the_event() {
        let spelt = |group, origin| {
            Names::one(group).among(&["a", "b", "c", "d", "e"].map(String::from), origin).to_string()
        };
        assert_eq!(spelt("majority", Some("d")), "d, e and a");
        assert_eq!(spelt("majority", Some("client")), "a, b and c");
        assert_eq!(spelt("minority", Some("e")), "e and a");
        assert_eq!(spelt("others", Some("b")), "c, d, e and a");
        assert_eq!(spelt("others", None), "a, b, c, d and e");
    }

    #[test]
    fn a_partition_cuts_only_links_between_its_sides() {
        let cut = |from: &str, way| {
            let partition = Partition { on: Names::one("a"), from: Names::one(from), way, reject: false };
            let links = ["aa", "ab", "ac", "ba", "bc", "ca", "cb"].into_iter();
            Vec::from_iter(links.filter(|link| partition.cuts([&link[..1]; 2], [&link[1..]; 2])))
        };
        assert_eq!(cut("*", None), ["ab", "ac", "ba", "ca"]);
        assert_eq!(cut("c", None), ["ac", "ca"]);
        assert_eq!(cut("*", Some(Way::Out)), ["ab", "ac"]);
        assert_eq!(cut("b", Some(Way::In)), ["ba"]);
    }
}
