//! Makes a rule match in a run whose ports, file names or messages are not those that it names.

use std::collections::HashSet;

use orchestrator_core::{Class, Course, Kind, Layer, Rule, Trigger};

/// Of rules with kinds of event. Beyond that, rules stay as they are.
const MOST_COMPARISONS: usize = 2_000_000;

/// Returns whether a rule changed. `other` is a run that lacks what they name. `own`, if it is known, is
/// the run that they come from.
pub(crate) fn loosen(rules: &mut [Rule], own: Option<&Course>, other: &Course) -> bool {
    let kinds = other.kinds.len() + own.map_or(0, |own| own.kinds.len());
    if rules.len() * kinds > MOST_COMPARISONS {
        return false;
    }
    let own_classes = own.iter().flat_map(|own| &own.kinds).map(|kind| &kind.class).collect();
    let (messages, mut is_changed) = (other.kinds.iter().map(|kind| &kind.message).collect(), false);
    for trigger in rules.iter_mut().flat_map(|rule| [&mut rule.when].into_iter().chain(&mut rule.until)) {
        if let Some(looser) =
            by_pattern(trigger, &own_classes, other).or_else(|| by_position(trigger, own?, other, &messages))
        {
            (*trigger, is_changed) = (looser, true);
        }
    }
    is_changed
}

/// Puts `*` for the one word in which the target differs from one that only the other run has.
fn by_pattern(trigger: &Trigger, own: &HashSet<&Class>, other: &Course) -> Option<Trigger> {
    let (target, layer) = (trigger.target.as_ref()?, trigger.op?.layer());
    let class = Trigger { message: None, ..trigger.clone() };
    if !matches!(layer, Layer::Fs | Layer::Net) || other.count(&class) > 0 {
        return None;
    }
    let any_target = Trigger { target: None, ..class };
    let classes = other.kinds.iter().map(|kind| &kind.class).filter(|class| any_target.matches_class(class));
    let pattern =
        classes.filter(|class| !own.contains(class)).find_map(|class| blend(target, &class.target, layer))?;
    let looser = Trigger { target: Some(pattern), ..trigger.clone() };
    // With further matches, `nth` would count other events.
    let mut matched = other.kinds.iter().map(|kind| &kind.class).filter(|class| looser.matches_class(class));
    let first = matched.next()?;
    (matched.all(|class| class == first)
        && own.iter().filter(|class| looser.matches_class(class)).count() <= 1)
        .then_some(looser)
}

fn blend(one: &str, other: &str, layer: Layer) -> Option<String> {
    let is_gap = |c: char| !c.is_alphanumeric() && c != '#';
    let [words, other_words] = [one, other].map(|target| Vec::from_iter(target.split(is_gap)));
    let mut differing = (0..words.len()).filter(|index| other_words.get(*index) != Some(&words[*index]));
    let index = differing.next().filter(|_| one.matches(is_gap).eq(other.matches(is_gap)))?;
    let start: usize = words[..index]
        .iter()
        .map(|word| word.len())
        .chain(one.matches(is_gap).take(index).map(str::len))
        .sum();
    let is_extension = index + 1 == words.len() && one[..start].ends_with('.') && words[index].len() <= 4;
    // Of a packet's target only the port may differ, and of a path neither all nor its extension.
    let may_vary =
        if layer == Layer::Net { one[..start].ends_with(':') } else { words.len() > 1 && !is_extension };
    (may_vary && differing.next().is_none())
        .then(|| [&one[..start], "*", &one[start + words[index].len()..]].concat())
}

/// Counts all packets of the class, if their messages are mostly different in each run.
fn by_position(
    trigger: &Trigger,
    own: &Course,
    other: &Course,
    messages: &HashSet<&Option<String>>,
) -> Option<Trigger> {
    let class = Trigger { message: None, ..trigger.clone() };
    let kinds = || own.kinds.iter().filter(|kind| class.matches_class(&kind.class));
    // Another node may say it there.
    let is_unknown = |kind: &&Kind| !messages.contains(&kind.message);
    let is_erratic = trigger.message.is_some()
        && other.count(trigger) == 0
        && other.count(&class) > 0
        && kinds().filter(is_unknown).count() * 3 > kinds().count() * 2;
    is_erratic.then(|| own.find(trigger)).flatten().map(|beat| class.clone().only(beat.position))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_or_one_word_of_a_path_may_differ() {
        let cases = [
            ("db2:20417", "db2:23001", Layer::Net, Some("db2:*")),
            ("client from :20417/udp", "client from :9/udp", Layer::Net, Some("client from :*/udp")),
            ("db2:7000", "db3:7000", Layer::Net, None),
            ("spool/ä-kqzv.tmp", "spool/ä-mwpa.tmp", Layer::Fs, Some("spool/ä-*.tmp")),
            ("a/b.tmp", "c/d.tmp", Layer::Fs, None),
            ("data.wal", "data.idx", Layer::Fs, None),
            ("tmp.kqzvwa", "tmp.mwpabe", Layer::Fs, Some("tmp.*")),
            ("log", "index", Layer::Fs, None),
            ("a.b", "a/c", Layer::Fs, None),
        ];
        for (one, other, layer, expected) in cases {
            assert_eq!(blend(one, other, layer).as_deref(), expected, "{one}");
        }
    }
}
