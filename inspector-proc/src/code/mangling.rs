//! Symbols as people write them.

/// Rust links in the code that starts and ends threads, where C calls a library.
const RUST_THREAD_CODE: [&str; 5] =
    ["std::thread", "std::sys::pal", "std::sys::thread", "thread_local", "thread_parking"];

pub fn demangle(symbol: &str) -> String {
    let name = in_full(symbol);
    if symbol.starts_with("_R") { without_brackets(&name) } else { name }
}

fn in_full(symbol: &str) -> String {
    addr2line::demangle_auto(symbol.into(), None).into_owned()
}

pub fn is_rust_thread_code(symbol: &str) -> bool {
    // To demangle every symbol of a large program would take long.
    (symbol.contains("thread") || symbol.contains("3pal")) && {
        // Only of a destructor do the type arguments say whose code it is.
        let name = if symbol.contains("3ptr") { in_full(symbol) } else { demangle(symbol) };
        // C++ has a `std::thread` too, into which the program's own code is inlined.
        !symbol.contains("St6thread") && RUST_THREAD_CODE.iter().any(|part| name.contains(part))
    }
}

/// Makes `a::Shelf::take` of `<a::Shelf<u8> as b::Store>::take::<u32>`.
fn without_brackets(name: &str) -> String {
    // How many of the open brackets are being left out.
    let (mut plain, mut hidden) = (String::new(), 0);
    let name = name.replace("->", "");
    for (at, character) in name.char_indices() {
        let opens_arguments =
            || plain.ends_with(|last: char| last == ':' || last == '_' || last.is_alphanumeric());
        match character {
            '<' if hidden > 0 => hidden += 1,
            '<' if opens_arguments() => {
                plain.truncate(plain.trim_end_matches(':').len());
                hidden = 1;
            }
            '<' => {}
            '>' => hidden -= u32::from(hidden > 0),
            _ if hidden > 0 => {}
            _ if name[at..].starts_with(" as ") => hidden = 1,
            _ => plain.push(character),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rust_function_goes_by_its_path() {
        let cases = [
            ("<stock::Shelf>::reserve", "stock::Shelf::reserve"),
            (
                "<a::Shelf<u8> as b::Store<c::D>>::take::<fn() -> u32>::{closure#0}",
                "a::Shelf::take::{closure#0}",
            ),
            ("a::run::<std::thread::Thread>", "a::run"),
        ];
        cases.iter().for_each(|(name, plain)| assert_eq!(without_brackets(name), *plain));
    }

    #[test]
    fn a_thread_among_its_type_arguments_does_not_make_a_function_the_runtime_s() {
        assert!(
            is_rust_thread_code("_RNvNtC3std6thread4park")
                && is_rust_thread_code("_ZN3std6thread4park17h0123456789abcdefE")
        );
        assert!(is_rust_thread_code("_RINvNtC4core3ptr9drop_glueNtNtC3std6thread6ThreadE"));
        assert!(!is_rust_thread_code("_RINvC1a3runNtNtC3std6thread6ThreadE"));
        assert!(!is_rust_thread_code("_ZNSt6thread11_State_implE6_M_runEv"));
    }
}
