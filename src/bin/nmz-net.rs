fn main() -> std::process::ExitCode {
    nmz::main(nmz::commands::net::execute)
}
