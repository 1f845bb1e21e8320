//! What real Typha, real Felix and a real firewall make of Serval. These tests need root and `CALICO_BIN`.

mod admission;
mod aggregated;
mod api_server;
mod boot;
mod changing;
mod closed;
mod ending;
mod enforcement;
mod explaining;
mod faults;
mod flows;
mod freshness;
mod groups;
mod guide;
mod harmless;
mod invalid;
mod ipv6;
mod loadtest;
mod lockout;
mod metal;
mod migration;
mod netfilter;
mod objects;
mod previewing;
mod proving;
mod provisioning;
mod quarantine;
mod record;
mod rendered;
mod replicas;
mod saved;
mod scope;
mod scope_switch;
mod site;
mod systemd;
mod waiting;
mod world;

/// Makes a test of a function for each supported Calico. The function takes the version.
macro_rules! on_each_calico {
    ($name:ident) => {
        mod $name {
            #[needs::test(calico)]
            fn calico_3_30() {
                super::$name("3.30")
            }

            #[needs::test(calico)]
            fn calico_3_32() {
                super::$name("3.32")
            }

            #[needs::test(calico)]
            fn calico_3_33() {
                super::$name("3.33")
            }
        }
    };
}
use on_each_calico;
