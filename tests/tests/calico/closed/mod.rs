//! A closed host is closed all over, nothing but a policy opens it, and what is said of it is measured.

mod break_glass;
mod chaos;
mod essentials;
pub mod lab;
mod measured;
mod recipes;
mod removal;
mod storage;
mod upgrade;
mod whole;

/// Makes a test of a function for each supported Calico, on each of iptables's back ends.
macro_rules! on_each_firewall {
    ($name:ident) => {
        mod $name {
            crate::closed::on_each_firewall!($name, calico_3_30_legacy, "3.30", "legacy");
            crate::closed::on_each_firewall!($name, calico_3_30_nft, "3.30", "nft");
            crate::closed::on_each_firewall!($name, calico_3_32_legacy, "3.32", "legacy");
            crate::closed::on_each_firewall!($name, calico_3_32_nft, "3.32", "nft");
            crate::closed::on_each_firewall!($name, calico_3_33_legacy, "3.33", "legacy");
            crate::closed::on_each_firewall!($name, calico_3_33_nft, "3.33", "nft");
        }
    };
    ($name:ident, $test:ident, $version:literal, $backend:literal) => {
        #[needs::test(calico)]
        fn $test() {
            super::$name(super::Lab::new($version, $backend))
        }
    };
}
use on_each_firewall;
