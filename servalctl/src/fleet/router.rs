//! The flags that say whether hosts are routers.

#[derive(Debug, Clone, Copy, clap::Args)]
#[group(skip)]
pub struct RouterFlags {
    /// Mark the host as a router, which goes on forwarding when it is closed.
    #[arg(long, env = "SERVAL_ROUTER")]
    router: bool,

    /// Take that mark away. A closed host then forwards only what a policy with applyOnForward allows.
    #[arg(long, env = "SERVAL_NO_ROUTER", conflicts_with = "router")]
    no_router: bool,
}

impl RouterFlags {
    /// `None` if neither flag is given.
    pub fn given(self) -> Option<bool> {
        (self.router || self.no_router).then_some(self.router)
    }
}
