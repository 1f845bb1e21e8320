//! The one HTTPS entrypoint for Calico hosts outside a cluster. `docs/architecture.md` has the map.

mod accept;
mod auth;
mod backend;
mod balance;
mod connection_limit;
mod denials;
mod driver;
mod export;
mod fanout;
mod front;
mod health;
mod health_port;
mod listener;
mod memory;
mod metrics;
mod origin;
mod refusals;
mod scoping;
mod settings;
mod shared_secret;
mod startup;
mod store_policy;
mod survey;
mod tls;
mod upstream;
mod worker;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    serval_cli::run(startup::run)
}
