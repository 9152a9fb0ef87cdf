//! Takes out of a path what differs between runs: numbers and random names become `#`.
//!
//! Merging two names costs only some aim, while a name that changes breaks every key of its class.
//! So doubtful words are replaced.

/// mktemp(1), Python and Rust's tempfile follow "tmp" with at least this many random characters.
const SHORTEST_RANDOM_NAME: usize = 6;
/// The shortest group of a UUID.
const SHORTEST_HEX_WORD: usize = 4;

pub fn stable_path(path: &str) -> String {
    let mut stable = String::with_capacity(path.len());
    let mut rest = path;
    while let Some(start) = rest.find(|c: char| c.is_ascii_alphanumeric()) {
        stable.push_str(&rest[..start]);
        rest = &rest[start..];
        if let Some((prefix, after)) = temporary_name(rest) {
            stable.extend([prefix, "#"]);
            rest = after;
            continue;
        }
        let (word, after) = split_run(rest, |c| c.is_ascii_alphanumeric());
        if varies(word) {
            stable.push('#');
        } else {
            push_without_numbers(&mut stable, word);
        }
        rest = after;
    }
    stable + rest
}

fn split_run(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

/// Splits "tmp.Xa3f9Qz1bc/rest" into "tmp." and "/rest".
fn temporary_name(text: &str) -> Option<(&'static str, &str)> {
    let prefix = ["tmp.", "tmp"].into_iter().find(|prefix| text.starts_with(prefix))?;
    let (random, after) = split_run(&text[prefix.len()..], |c| c.is_ascii_alphanumeric() || c == '_');
    (random.len() >= SHORTEST_RANDOM_NAME).then_some((prefix, after))
}

fn varies(word: &str) -> bool {
    let has = |test: fn(&u8) -> bool, from: usize| word.as_bytes()[from..].iter().any(test);
    let numeric = has(u8::is_ascii_digit, 0) || word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mixed_case = has(u8::is_ascii_uppercase, 1) && has(u8::is_ascii_lowercase, 0);
    (word.len() >= SHORTEST_HEX_WORD && numeric) || (word.len() >= SHORTEST_RANDOM_NAME && mixed_case)
}

fn push_without_numbers(stable: &mut String, word: &str) {
    for c in word.chars() {
        if !c.is_ascii_digit() {
            stable.push(c);
        } else if !stable.ends_with('#') {
            stable.push('#');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::stable_path;

    #[test]
    fn what_varies_between_runs_is_replaced() {
        let cases = [
            ("member/wal/0000000000000000-00000000000000af.wal", "member/wal/#-#.wal"),
            ("member/snap/db", "member/snap/db"),
            ("tmp.xkqPzrtbwe/out", "tmp.#/out"),
            ("tmpab_cdxyz.json", "tmp#.json"),
            (".tmpqwerty/a", ".tmp#/a"),
            ("state.tmp", "state.tmp"),
            ("fooXbQzkT", "#"),
            ("go-build123456/b001", "go-#/#"),
            ("lock.7", "lock.#"),
            ("lock.31337", "lock.#"),
            ("db1/MANIFEST-000004", "db#/MANIFEST-#"),
            ("123e4567-eabb-12d3-a456-426614174000", "#-#-#-#-#"),
            ("données/файл 2.txt", "données/файл #.txt"),
            ("", ""),
        ];
        for (path, stable) in cases {
            assert_eq!(stable_path(path), stable, "{path}");
        }
    }
}
