//! The gateway and the agent as processes, with no cluster.

mod bad_input;
mod certificates;
mod drivers;
mod flows;
mod freshness;
mod go;
mod loadtest;
mod middleboxes;
mod origins;
mod overrides;
mod proxies;
mod released;
mod reports;
mod scopes;
mod stalls;
mod streams;

/// Makes a test of each function for each driver. The function takes a setup with that driver.
macro_rules! on_each_driver {
    ($($name:ident),* $(,)?) => {
        mod uring {
            $(#[needs::test(io_uring)] fn $name() { super::$name(crate::drivers::uring()) })*
        }
        mod epoll {
            $(#[test] fn $name() { super::$name(serval_tests::gateway::Setup::new().set("IO", "epoll")) })*
        }
    };
}
use on_each_driver;
