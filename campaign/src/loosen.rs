//! Makes a rule match in a run whose ports, file names or messages are not those that it names.

use orchestrator_core::{Class, Course, Kind, Layer, Rule, Trigger};

/// Returns whether a rule changed. `other` is a run that lacks what they name. `own`, if it is known, is
/// the run that they come from.
pub(crate) fn loosen(rules: &mut [Rule], own: Option<&Course>, other: &Course) -> bool {
    let mut is_changed = false;
    for trigger in rules.iter_mut().flat_map(|rule| [&mut rule.when].into_iter().chain(&mut rule.until)) {
        if let Some(looser) = by_pattern(trigger, own, other).or_else(|| by_position(trigger, own?, other)) {
            (*trigger, is_changed) = (looser, true);
        }
    }
    is_changed
}

/// Puts `*` for the one word in which the target differs from one that only the other run has.
fn by_pattern(trigger: &Trigger, own: Option<&Course>, other: &Course) -> Option<Trigger> {
    let (target, layer) = (trigger.target.as_ref()?, trigger.op?.layer());
    let class = Trigger { message: None, ..trigger.clone() };
    if !matches!(layer, Layer::Fs | Layer::Net) || other.count(&class) > 0 {
        return None;
    }
    let any_target = Trigger { target: None, ..class };
    let is_new = |class: &Class| own.is_none_or(|own| own.count(&Trigger::every(class)) == 0);
    let classes = other.kinds.iter().map(|kind| &kind.class).filter(|class| any_target.matches_class(class));
    let pattern =
        classes.filter(|class| is_new(class)).find_map(|class| blend(target, &class.target, layer))?;
    let looser = Trigger { target: Some(pattern), ..trigger.clone() };
    // With further matches, `nth` would count other events.
    let mut matched = other.kinds.iter().map(|kind| &kind.class).filter(|class| looser.matches_class(class));
    let first = matched.next()?;
    (matched.all(|class| class == first) && own.is_none_or(|own| own.count(&looser) == own.count(trigger)))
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
    // Of a packet's target only the port may differ, and of a path not everything.
    let may_vary = if layer == Layer::Net { one[..start].ends_with(':') } else { words.len() > 1 };
    (may_vary && differing.next().is_none())
        .then(|| [&one[..start], "*", &one[start + words[index].len()..]].concat())
}

/// Counts all packets of the class, if their messages are mostly different in each run.
fn by_position(trigger: &Trigger, own: &Course, other: &Course) -> Option<Trigger> {
    let class = Trigger { message: None, ..trigger.clone() };
    let kinds = || own.kinds.iter().filter(|kind| class.matches_class(&kind.class));
    // Another node may say it there.
    let is_unknown = |kind: &&Kind| other.kinds.iter().all(|known| known.message != kind.message);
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
            ("log", "index", Layer::Fs, None),
            ("a.b", "a/c", Layer::Fs, None),
        ];
        for (one, other, layer, expected) in cases {
            assert_eq!(blend(one, other, layer).as_deref(), expected, "{one}");
        }
    }
}
