//! Seeded selectors and specs. Most are valid, or one slip away from it. Typha can decode all of them.

use fastrand::Rng;
use serde_json::{Value, json};

pub struct Cases(Rng);

impl Cases {
    /// `SEED=n` picks others.
    pub fn seeded() -> Self {
        Self(Rng::with_seed(std::env::var("SEED").map_or(1, |text| text.parse().unwrap())))
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.0.usize(..odds) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    /// One of the `good` values, and now and then one of the `odd` ones.
    fn mostly(&mut self, good: Value, odd: Value) -> Value {
        let choices = if self.one_in(8) { odd } else { good };
        self.pick(choices.as_array().unwrap())
    }

    fn tokens(&mut self, depth: usize) -> Vec<String> {
        let label = match self.one_in(30) {
            // The limit is 512, and Typha puts five characters in front of a namespace's label.
            true => "x".repeat(self.pick(&[500, 513])),
            false => self.pick(&["a", "role", "a.b/c-d_E9", "in", "has", "all", "not", "contains"]).to_owned(),
        };
        let label = label.as_str();
        let text = self.pick(&["'db'", "\"db\"", "''", "'a\"b'", "\"it's\"", "')'", "'(('", "'é\n'", "'a && b'"]);
        let words = match self.0.usize(..if depth == 0 { 6 } else { 11 }) {
            0 => vec![self.pick(&["all(", "global("]), ")"],
            1 => vec!["has(", label, ")"],
            2 | 3 => vec![label, self.pick(&["==", "!="]), text],
            4 => vec![label, self.pick(&[" contains", " starts with", " endswith", "\tends  with"]), text],
            5 => {
                let members = self.pick(&[vec![], vec![text], vec![text, ","], vec![text, ",", "'b'"]]);
                [vec![label, self.pick(&[" in", " not in", " notin"]), "{"], members, vec!["}"]].concat()
            }
            6 => return [vec!["!".into()], self.tokens(depth - 1)].concat(),
            7 | 8 => return [vec!["(".into()], self.tokens(depth - 1), vec![")".into()]].concat(),
            _ => {
                let operator = self.pick(&["&&", "||"]).into();
                return [self.tokens(depth - 1), vec![operator], self.tokens(depth - 1)].concat();
            }
        };
        words.into_iter().map(str::to_owned).collect()
    }

    /// One in `odds` has a slip.
    pub fn selector(&mut self, odds: usize) -> String {
        let mut tokens = self.tokens(4);
        if self.one_in(odds) {
            let (at, other) = (self.0.usize(..tokens.len()), self.0.usize(..tokens.len()));
            let stray =
                self.pick(&["=", "&", "|", "(", ")", "'", "\"", "!", ",", "\n", "a", "&&", "é", "}"]).to_owned();
            match self.0.usize(..12) {
                0 | 1 => drop(tokens.remove(at)),
                2 | 3 => tokens.insert(at, stray),
                4 | 5 => tokens[at] = stray,
                6 | 7 => tokens.swap(at, other),
                8 => tokens[at] = tokens[at].trim().replace('(', " ("),
                9 => tokens.clear(),
                _ => tokens = [tokens, vec![") || (has(a)".into()]].concat(),
            }
        }
        tokens
            .into_iter()
            .chain([String::new()])
            .map(|token| self.pick(&["", "", " ", " \t"]).to_owned() + &token)
            .collect()
    }

    fn end(&mut self, may_have_ports: bool) -> Value {
        let mut end = json!({});
        for field in ["selector", "notSelector", "namespaceSelector"] {
            if self.one_in(6) {
                end[field] = self.selector(6).into();
            }
        }
        if self.one_in(10) {
            end["serviceAccounts"] =
                json!({"selector": self.selector(6), "names": self.pick(&[json!([]), json!(["a"])])});
        }
        if self.one_in(40) {
            end["selector"] = " ".into();
        }
        for field in ["ports", "notPorts"] {
            if self.one_in(if may_have_ports { 3 } else { 30 }) {
                let good = json!([1, 65535, "80", "080", "80:90", "7:7", "http", "a-1", "abcdefghijklmno"]);
                let odd = json!([0, "0", "0:9", "HTTP", "a_b", "a--b", "-a", "1-2", "a.b", "abcdefghijklmnop"]);
                end[field] = json!([self.mostly(good, odd)]);
            }
        }
        end
    }

    fn rule(&mut self) -> Value {
        let mut rule =
            json!({"action": self.mostly(json!(["Allow", "Deny"]), json!(["Log", "Pass", "allow", "Drop"]))});
        let (with_ports, odd) =
            (json!(["TCP", "udp", "Sctp", 6, "17", "0132"]), json!([0, "0", "", "TPC", "256", "+6"]));
        let may_have_ports = self.one_in(2);
        if may_have_ports {
            rule["protocol"] = self.mostly(with_ports, odd.clone());
        } else if self.one_in(2) {
            rule["protocol"] = self.mostly(json!(["ICMP", "ICMPv6", "UDPLite", 1, 255, "47"]), odd.clone());
            if self.one_in(2) {
                let kind = self.mostly(json!([0, 8, 254]), json!([255, -1]));
                let code = self.mostly(json!([0, 255]), json!([256, -1]));
                rule[self.pick(&["icmp", "notICMP"])] = json!({"type": kind, "code": code});
            }
        }
        if self.one_in(8) {
            rule["notProtocol"] = self.mostly(json!(["UDP", 47]), odd);
        }
        if self.one_in(6) {
            rule["ipVersion"] = self.mostly(json!([4, 6]), json!([0, 5]));
        }
        for end in ["source", "destination"] {
            if self.one_in(2) {
                rule[end] = self.end(may_have_ports);
            }
        }
        // Only here, since Typha 3.30 can crash on a destination that is no address.
        if self.one_in(8) {
            rule["source"]["nets"] =
                json!([self.mostly(json!(["10.0.0.0/8", "fd00::1"]), json!(["10.0.0.0/33", "office"]))]);
        }
        rule
    }

    pub fn policy(&mut self) -> Value {
        let mut spec = json!({});
        for (field, odds) in [("selector", 2), ("namespaceSelector", 3), ("serviceAccountSelector", 6)] {
            if self.one_in(odds) {
                spec[field] = self.selector(3).into();
            }
        }
        for way in ["ingress", "egress"] {
            spec[way] = Value::from_iter((0..self.0.usize(..3)).map(|_| self.rule()));
        }
        if self.one_in(6) {
            let hint = "AssumeNeededOnEveryNode";
            spec["performanceHints"] = self.mostly(json!([[], [hint]]), json!([[hint, hint], ["Fast"], [""]]));
        }
        spec
    }

    pub fn endpoint(&mut self) -> Value {
        let name = |cases: &mut Self| {
            cases.mostly(json!(["a", "A_b.c-9", "x".repeat(128)]), json!(["", "a b", "a/b", "x".repeat(129)]))
        };
        let port = json!({
            "name": name(self),
            "port": self.mostly(json!([1, 65535]), json!([0])),
            "protocol": self.mostly(json!(["TCP", "udp", "SCTP"]), json!([6, "6", "ICMP", ""])),
        });
        let interfaces = json!(["eth*", "eth0:1", "eth0 ", "abcdefghijklmnop", "**"]);
        json!({
            "node": self.mostly(json!(["db-1", "Not a name"]), json!([""])),
            "interfaceName": self.mostly(json!(["*", "", "eth0.100", "abcdefghijklmno"]), interfaces),
            "expectedIPs": [self.mostly(json!(["192.0.2.1", "fd00::1"]), json!(["nowhere", "192.0.2.0/24"]))],
            "profiles": [name(self)],
            "ports": if self.one_in(2) { vec![port] } else { vec![] },
        })
    }
}
