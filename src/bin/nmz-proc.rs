fn main() -> std::process::ExitCode {
    nmz::main(nmz::commands::proc::execute)
}
