//! A fleet whose hosts report what a test says.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use serde_json::Value;
use serval_calico::{Protocol, Selector, api::V3};
use serval_flows::*;
use serval_recommend::{ExistingPolicy, NoRecommendation, Recommendation, Recommender, RecommenderInput};

/// 2027-01-15.
pub const START: u64 = 1_800_000_000;
pub const DAY: u64 = 86_400;
pub const IS_HOST: &str = " && hostendpoint.projectcalico.org/type == 'nonclusterhost'";

#[derive(Default, Clone)]
pub struct Fleet {
    pub hosts: Vec<(FleetHost, bool)>,
    pub flows: BTreeMap<String, Vec<Flow>>,
    pub peers: Vec<(IpNet, FlowPeer)>,
    /// These break off after their first page.
    pub failing: Vec<&'static str>,
    pub pod_ages: HashMap<String, u64>,
    pub policies: Vec<ExistingPolicy>,
    pub selected_by: Vec<String>,
    /// Seconds since `START`.
    pub watched: u64,
}

pub fn labels(text: &str) -> BTreeMap<String, String> {
    text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn net(text: &str) -> IpNet {
    text.parse().unwrap_or_else(|_| text.parse::<IpAddr>().unwrap().into())
}

/// `count` connections at `START`, all allowed and answered.
pub fn tcp(from: &str, to: &str, port: u16, count: u64) -> Flow {
    let key = FlowKey {
        direction: FlowDirection::In,
        protocol: Protocol::TCP,
        from: net(from),
        to: net(to),
        ports: FlowPorts::One(port),
        translated: None,
        allowed: true,
        breadth: FlowBreadth::Single,
    };
    Flow::new(key, FlowTally { count, answered: count, first: START, last: START, was_open: false })
}

pub fn with(mut flow: Flow, change: impl FnOnce(&mut Flow)) -> Flow {
    change(&mut flow);
    flow
}

pub fn unanswered(flow: Flow) -> Flow {
    with(flow, |flow| flow.tally.answered = 0)
}

pub fn udp(flow: Flow) -> Flow {
    with(flow, |flow| flow.key.protocol = Protocol::UDP)
}

impl Fleet {
    /// Each is a name and its labels. They have the addresses from 10.0.0.1 on, and all are asked.
    pub fn of(hosts: &[(&str, &str)]) -> Self {
        let host = |((name, text), number): (&(&str, &str), u32)| {
            let labels = labels(&format!("{text} hostendpoint.projectcalico.org/type=nonclusterhost"));
            let addresses = vec![IpAddr::from((10 << 24 | number).to_be_bytes())];
            (FleetHost { name: name.to_string(), labels, addresses }, true)
        };
        Self { hosts: hosts.iter().zip(1..).map(host).collect(), watched: 60, ..Self::default() }
    }

    /// Each end that is a host reports it.
    pub fn see(&mut self, flow: Flow) {
        for (end, direction) in [(flow.key.from, FlowDirection::Out), (flow.key.to, FlowDirection::In)] {
            if let Some((host, _)) = self.hosts.iter().find(|(host, _)| host.addresses.contains(&end.addr())) {
                self.claim(&host.name.clone(), with(flow.clone(), |flow| flow.key.direction = direction));
            }
        }
    }

    pub fn claim(&mut self, host: &str, flow: Flow) {
        self.flows.entry(host.to_owned()).or_default().push(flow);
    }

    pub fn recommender(&self) -> Recommender {
        let mut recommender = Recommender::new(RecommenderInput {
            api_version: V3,
            selected_by: self.selected_by.clone(),
            policies: self.policies.clone(),
            ..RecommenderInput::default()
        });
        recommender.take(SurveyEvent::Fleet(self.hosts.clone()));
        recommender.take(SurveyEvent::Peers(self.peers.clone()));
        recommender
    }

    pub fn coverage(&self) -> Option<HistoryCoverage> {
        Some(HistoryCoverage { now: START + self.watched, since: Some(START), ..HistoryCoverage::default() })
    }

    /// Every host's first page comes before any second one.
    pub fn try_recommend(&self) -> Result<Recommendation, NoRecommendation> {
        let mut recommender = self.recommender();
        for is_last in [false, true] {
            for (FleetHost { name, .. }, _) in self.hosts.iter().filter(|(_, is_asked)| *is_asked) {
                let flows = self.flows.get(name).into_iter().flatten().skip(is_last.into()).step_by(2);
                let coverage = self.coverage().filter(|_| !is_last);
                let page = HostFlows { coverage, flows: flows.cloned().collect(), ..HostFlows::default() };
                recommender.take(match is_last && self.failing.contains(&&**name) {
                    true => SurveyEvent::Unanswered { host: name.clone(), why: "it broke off".into() },
                    false => SurveyEvent::Page { host: name.clone(), page, is_last },
                });
            }
        }
        recommender.finish(&self.pod_ages)
    }

    pub fn yaml(&self) -> String {
        self.try_recommend().unwrap().yaml
    }

    /// The comments as one line.
    pub fn comments(&self) -> String {
        let yaml = self.yaml();
        Vec::from_iter(yaml.lines().filter_map(|line| Some(line.trim().strip_prefix('#')?.trim()))).join(" ")
    }

    /// By their names without the prefix.
    pub fn specs(&self) -> BTreeMap<String, Value> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(&self.yaml()).unwrap();
        let entry = |policy: Value| {
            assert_eq!(policy["kind"], "StagedGlobalNetworkPolicy");
            Selector::parse(policy["spec"]["selector"].as_str().unwrap()).unwrap();
            let name = policy["metadata"]["name"].as_str().unwrap().strip_prefix("default.recommended-").unwrap();
            (name.to_owned(), policy["spec"].clone())
        };
        documents.into_iter().filter(|document| !document.is_null()).map(entry).collect()
    }

    /// The rules of the first policy whose name starts so, each as `in TCP SOURCE > DESTINATION PORTS`.
    pub fn rules(&self, name: &str) -> Vec<String> {
        let (_, spec) = self.specs().into_iter().find(|(own, _)| own.starts_with(name)).unwrap();
        let words = |value: &Value| value.to_string().replace(['"', '[', ']'], "").replace("null", "");
        let end = |end: &Value| {
            let selector = words(&end["selector"]);
            assert_eq!(selector.ends_with(IS_HOST), end["namespaceSelector"] == "global()");
            let namespace = words(&end["namespaceSelector"]).replace("global()", "");
            format!("{namespace} {} {} {}", selector.replace(IS_HOST, ""), words(&end["nets"]), words(&end["ports"]))
        };
        let rules = [("in", "ingress"), ("out", "egress")].into_iter().flat_map(|(way, field)| {
            spec[field].as_array().unwrap().iter().map(move |rule| {
                let [protocol, icmp] = [&rule["protocol"], &rule["icmp"]["type"]].map(words);
                format!("{way} {protocol} {icmp} {} > {}", end(&rule["source"]), end(&rule["destination"]))
            })
        });
        rules.map(|rule| Vec::from_iter(rule.split_whitespace()).join(" ")).collect()
    }
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}
