fn main() -> std::process::ExitCode {
    servalctl::main()
}
