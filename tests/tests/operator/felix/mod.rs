//! From a bare host to enforced policy, with real Typha, real Felix and a real firewall. These need `CALICO_BIN`.

mod boot;
mod changing;
mod closed;
mod explaining;
mod faults;
mod groups;
mod harmless;
mod invalid;
mod ipv6;
mod lockout;
mod migration;
mod provisioning;
mod saved;
mod scopes;
mod systemd;
mod waiting;

mod metal;
mod site;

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
