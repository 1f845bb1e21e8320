fn main() -> std::process::ExitCode {
    serval_cli::run(serval_controller::run::main)
}
