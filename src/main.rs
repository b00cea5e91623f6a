fn main() -> std::process::ExitCode {
    nats_spool::main()
}
