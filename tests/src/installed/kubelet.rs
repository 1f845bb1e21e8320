//! Keeps a gateway's certificate as its Deployment says, and reports each rollout as done.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::Value;

use super::{
    keys::Pair,
    world::{World, items, text},
};
use crate::network::GATEWAY;

/// A gateway looks at its files once a second.
const RELOAD: Duration = Duration::from_millis(1200);

/// Runs `test`, and meanwhile `beside` again and again. `dir` has the gateway's files.
pub fn during<T>(world: &World, dir: &Path, mut beside: impl FnMut() + Send, test: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rolled_out = Value::Null;
            while !is_over.load(Relaxed) {
                let deployment = world.child("deployments", "serval");
                if deployment["spec"] != rolled_out {
                    mount(world, &deployment, dir);
                    world.run_pods("serval", GATEWAY);
                    rolled_out = deployment["spec"].clone();
                }
                beside();
                thread::sleep(Duration::from_millis(500));
            }
        });
        let _stop = Stop(&is_over);
        test()
    })
}

fn mount(world: &World, deployment: &Value, dir: &Path) {
    let volumes = items(&deployment["spec"]["template"]["spec"]["volumes"]);
    let serving = volumes.iter().find(|volume| volume["name"] == "serving").unwrap();
    let pair = Pair::of(&world.child("secrets", text(&serving["secret"]["secretName"])));
    fs::write(dir.join("tls.key"), pair.key).and(fs::write(dir.join("tls.crt"), pair.cert)).unwrap();
    thread::sleep(RELOAD);
}
