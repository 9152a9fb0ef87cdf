//! Lines that output must hold: in sections that come in order, and in any order within each.

use std::collections::HashMap;

use aho_corasick::AhoCorasick;
use anyhow::{Result, bail, ensure};

use super::assignment::Assignment;

struct Pattern {
    /// Its line in the file.
    number: usize,
    /// Its place in `texts`.
    id: usize,
}

pub struct Patterns {
    file: &'static str,
    /// Each once.
    texts: Vec<String>,
    finder: AhoCorasick,
    sections: Vec<Vec<Pattern>>,
}

/// Those that are not blank, trimmed and with their numbers.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    (1..).zip(lines).filter(|(_, line)| !line.is_empty())
}

impl Patterns {
    pub fn parse<'a>(file: &'static str, lines: impl Iterator<Item = (usize, &'a str)>) -> Result<Self> {
        let (mut texts, mut ids) = (Vec::new(), HashMap::new());
        let (mut sections, mut is_unordered) = (vec![Vec::new()], false);
        for (number, line) in lines {
            ensure!(
                !line.contains('\r'),
                "{file}:{number}: a carriage return alone ends no line; save it with LF or CRLF"
            );
            let comment = line.strip_prefix('#').map(str::trim);
            match comment.map(|comment| {
                comment.split(|c: char| c.is_whitespace() || ":,.".contains(c)).next().unwrap_or("")
            }) {
                Some("@unordered") if texts.is_empty() => is_unordered = true,
                Some("@unordered") => {
                    bail!("{file}:{number}: `# @unordered` must come before the first pattern")
                }
                Some("@barrier") => sections.push(Vec::new()),
                Some(word) if word.starts_with('@') && comment == Some(word) => {
                    bail!("{file}:{number}: there is no `{word}`, only `@unordered` and `@barrier`")
                }
                Some(_) => {}
                None => {
                    let id = *ids.entry(line).or_insert_with(|| {
                        texts.push(line.to_owned());
                        texts.len() - 1
                    });
                    sections.last_mut().expect("there is a section").push(Pattern { number, id });
                    sections.extend((!is_unordered).then(Vec::new));
                }
            }
        }
        sections.retain(|section| !section.is_empty());
        Ok(Self { file, finder: AhoCorasick::new(&texts)?, texts, sections })
    }

    pub fn mention(&self, words: &str) -> bool {
        self.texts.iter().any(|text| text.contains(words))
    }

    /// Says what is wrong with `output`, which is called `name`.
    pub fn flaw(&self, output: &str, name: &str) -> Option<String> {
        let assign = |patterns: &[Pattern]| Assignment::new(patterns.iter().map(|pattern| pattern.id));
        let mut anywhere = Assignment::new(self.sections.iter().flatten().map(|pattern| pattern.id));
        let mut is_seen = vec![false; self.texts.len()];
        // The section under way, and the line that completed the one before.
        let (mut section, mut barrier, mut in_order) = (0, 0, assign(self.sections.first()?));
        for (number, line) in (1..).zip(output.lines()) {
            let mut fits = Vec::from_iter(
                self.finder.find_overlapping_iter(line).map(|found| found.pattern().as_usize()),
            );
            fits.sort_unstable();
            fits.dedup();
            if fits.is_empty() {
                continue;
            }
            fits.iter().for_each(|id| is_seen[*id] = true);
            anywhere.offer(number, &fits);
            in_order.offer(number, &fits);
            if in_order.is_complete() {
                (section, barrier) = (section + 1, number);
                in_order = assign(self.sections.get(section)?);
            }
        }

        let cite =
            |pattern: &Pattern| format!("`{}` ({}:{})", self.texts[pattern.id], self.file, pattern.number);
        let all = || self.sections.iter().flatten();
        if let Some(absent) = all().find(|pattern| !is_seen[pattern.id]) {
            return Some(format!("{} is missing from {name}", cite(absent)));
        }
        if let Some(starved) = all().rfind(|pattern| anywhere.lacks(pattern.id)) {
            return Some(format!(
                "{} is missing from {name}: other patterns need each line that holds it",
                cite(starved)
            ));
        }
        // Later lines do not suffice for the section, so in any order it takes an earlier one.
        let early = |pattern: &Pattern| {
            anywhere.lines_of(pattern.id).iter().copied().filter(|line| *line <= barrier).max()
        };
        let hasty = self.sections[section].iter().filter_map(|pattern| Some((pattern, early(pattern)?)));
        let (hasty, line) =
            hasty.max_by_key(|(pattern, _)| in_order.lacks(pattern.id)).expect("a line came early");
        let before = match &self.sections[section - 1][..] {
            [only] => cite(only),
            _ => "all of the section before it".to_owned(),
        };
        Some(format!(
            "{} is out of order: it came in line {line} of {name}, but must follow {before}",
            cite(hasty)
        ))
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;

    fn flaw(patterns: &str, output: &str) -> Option<String> {
        Patterns::parse("e", numbered_lines(patterns)).unwrap().flaw(output, "it")
    }

    #[test]
    fn a_flaw_is_named_for_what_it_is() {
        let cases = [
            ("\u{feff}# note\r\n a \r\n\r\nb #1", "x\nca\nb #1!", None),
            ("# @unordered (they race)\nok\nok 1", "ok 1\nok 2", None),
            (
                "a\nb",
                "b\na",
                Some("`b` (e:2) is out of order: it came in line 1 of it, but must follow `a` (e:1)"),
            ),
            ("a\nb\nc", "b\na", Some("`c` (e:3) is missing from it")),
            (
                "a\na",
                "a a",
                Some("`a` (e:2) is missing from it: other patterns need each line that holds it"),
            ),
            (
                "# @unordered\na\nb\n# @barrier\nc\nd",
                "b\nc\na\nd",
                Some(
                    "`c` (e:5) is out of order: it came in line 2 of it, but must follow all of the section before it",
                ),
            ),
        ];
        for (patterns, output, expected) in cases {
            assert_eq!(flaw(patterns, output).as_deref(), expected);
        }
    }

    /// Tries every assignment. Each pattern comes with its section.
    fn can_match(patterns: &[(u64, String)], lines: &[String], taken: &mut Vec<(u64, usize)>) -> bool {
        let Some(((section, text), rest)) = patterns.split_first() else { return true };
        (0..lines.len()).any(|line| {
            let is_open =
                taken.iter().all(|&(other, at)| if other == *section { at != line } else { at < line });
            taken.push((*section, line));
            let matches = is_open && lines[line].contains(text) && can_match(rest, lines, taken);
            taken.pop();
            matches
        })
    }

    #[test]
    fn it_agrees_with_trying_every_assignment() {
        let (dice, mut tally) = (&mut Dice::new(1), [0; 3]);
        for _ in 0..5000 {
            let word = |dice: &mut Dice, most| {
                String::from_iter((0..=dice.below(most)).map(|_| ['a', 'b', 'c'][dice.below(3) as usize]))
            };
            let lines = Vec::from_iter((0..7).map(|_| word(dice, 4)));
            let (mut file, mut patterns, mut section) = ("# @unordered\n".to_owned(), Vec::new(), 0);
            for _ in 0..=dice.below(6) {
                if dice.chance(0.3) {
                    (file, section) = (file + "# @barrier\n", section + 1);
                }
                let text = word(dice, 2);
                file += &format!("{text}\n");
                patterns.push((section, text));
            }
            let orderless = Vec::from_iter(patterns.iter().map(|(_, text)| (0, text.clone())));
            let truth = [patterns, orderless]
                .iter()
                .filter(|patterns| !can_match(patterns, &lines, &mut Vec::new()))
                .count();
            let verdict = flaw(&file, &lines.join("\n"))
                .map_or(0, |flaw| if flaw.contains("out of order") { 1 } else { 2 });
            assert_eq!(verdict, truth, "{file}{lines:?}");
            tally[truth] += 1;
        }
        assert!(tally.iter().all(|count| *count > 200), "{tally:?}");
    }

    #[test]
    fn many_equal_and_surplus_lines_are_matched() {
        let patterns = format!("# @unordered\n{}end", "ok\n".repeat(20_000));
        assert_eq!(flaw(&patterns, &format!("{}end", "ok\n".repeat(60_000))), None);
    }
}
