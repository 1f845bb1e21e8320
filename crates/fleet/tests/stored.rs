//! What earlier releases stored in the cluster, or printed for hosts, still opens whole.

use std::{sync::Arc, time::Duration};

use clap::Parser;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde::de::DeserializeOwned;
use serval_enrollment::{Directions, Envelope, GroupString, JoinString};
use serval_fleet::{
    account::ObjectRole,
    group::HostGroup,
    inventory::{self, LastSeen},
    tokens,
};
use serval_k8s::{
    kinds::{Kind, ObjectKey},
    object::{self, Object, config_text, secret_text},
};
use serval_plan::{
    Inputs, ReadError, names,
    pki::{Certificates, Keypair},
    resource::{NonClusterHostStatus, ValidSpec},
    rotation::{Rotation, RotationStage},
    site::Site,
};
use time::OffsetDateTime;

const FIRST: Recording = Recording(include_str!("data/50885a7.jsonl"));
const SECOND: Recording = Recording(include_str!("data/6d77dc5.jsonl"));

struct Recording(&'static str);

impl Recording {
    fn objects(&self) -> impl Iterator<Item = Object> {
        self.0.lines().map(|line| serde_json::from_str(line).unwrap())
    }

    fn named<T: DeserializeOwned>(&self, name: &str) -> T {
        object::parse(&self.objects().find(|it| it.metadata.name.as_deref() == Some(name)).expect(name)).unwrap()
    }

    /// When it was made, so that its certificates never expire.
    fn time(&self) -> OffsetDateTime {
        let created = self.named::<Secret>(names::CA_SECRET).metadata.creation_timestamp.unwrap();
        OffsetDateTime::from_unix_timestamp(created.0.as_second()).unwrap()
    }
}

impl Inputs for Recording {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError> {
        Ok(self.objects().find(|object| key.is(object)).map(Arc::new))
    }

    fn count_hosts(&self, _: Kind) -> Result<i64, ReadError> {
        Ok(0)
    }
}

#[derive(Parser)]
struct SiteFlags {
    #[command(flatten)]
    site: Site,
}

#[test]
fn a_join_string_opens_its_envelope_which_holds_the_hosts_credential() {
    let text = include_str!("data/50885a7-join-string");
    let join: JoinString = text.parse().unwrap();
    assert_eq!((&*join.server, &*join.host, &*join.to_string()), ("https://hosts.example.com", "db-1", text.trim()));
    assert_eq!(join.authorities_pem(), secret_text(&FIRST.named(names::CA_SECRET), "tls.crt"));

    let credential = FIRST.objects().find(|it| ObjectRole::Credential.is_role_of(&it.metadata)).unwrap();
    let credential: Secret = object::parse(&credential).unwrap();
    assert_eq!(ObjectRole::Credential.host_of(&credential.metadata), Some("db-1"));
    let account: Object = FIRST.named("db-1");
    assert!(ObjectRole::Host.is_role_of(&account.metadata) && tokens::is_for(&credential, &account.metadata));

    let envelope = Envelope::to(&join.token);
    let contents = envelope.open(&FIRST.named(envelope.name())).unwrap().unwrap();
    assert_eq!((Some(contents.token), contents.legacy), (secret_text(&credential, "token"), None));
}

#[test]
fn the_plan_for_a_stored_resource_keeps_its_keys() {
    let stored: Object = FIRST.named(names::RESOURCE);
    let resource = ValidSpec::new(&stored).unwrap();
    assert_eq!(object::to_json(&resource.spec), stored.data["spec"]);
    assert_eq!(object::to_json(&NonClusterHostStatus::of(&stored)), stored.data["status"]);

    let site = SiteFlags::parse_from(["test", "--typha-namespace=calico-system"]).site;
    let plan = serval_plan::plan(Some(&resource), &FIRST, &site, FIRST.time());
    let wanted = |name| plan.children.iter().find(|child| child.key.name == name).map(|child| &child.object);
    assert_eq!(wanted(names::CA_SECRET), None);
    for name in [names::SERVING_SECRET, names::TICKET_SECRET] {
        assert_eq!(wanted(name).unwrap().as_ref().unwrap().data["data"], FIRST.named::<Object>(name).data["data"]);
    }
    let client = Keypair::from_secret(&FIRST.named(names::TYPHA_CLIENT_SECRET), FIRST.time()).unwrap();
    let bundle: ConfigMap = FIRST.named(names::CA_BUNDLE);
    assert!(Certificates::parse(config_text(&bundle, names::TYPHA_CA_KEY).unwrap()).unwrap().vouch_for(&client.chain));
}

#[test]
fn a_group_and_its_string_open() {
    let group: HostGroup = SECOND.named("web");
    assert_eq!(object::to_json(&group.spec), SECOND.named::<Object>("web").data["spec"]);
    assert_eq!((group.spec.remove_after(), group.status.unwrap().hosts), (Some(Duration::from_mins(90)), Some(0)));

    let text = include_str!("data/6d77dc5-group-string");
    let string: GroupString = text.parse().unwrap();
    assert_eq!((&*string.group, &*string.to_string()), ("web", text.trim()));
    assert_eq!(string.authorities_pem(), secret_text(&SECOND.named(names::CA_SECRET), "tls.crt"));
}

#[test]
fn a_page_of_the_inventory_opens_unless_its_version_is_newer() {
    let mut page: ConfigMap = SECOND.named(&inventory::page_name(inventory::page_of("a")));
    let records = [("a".into(), LastSeen::Connected), ("q".into(), LastSeen::GoneSince(1_798_751_241))];
    assert_eq!(inventory::parse(&page).unwrap(), records.into());
    page.data.as_mut().unwrap().insert("version".into(), "2".into());
    assert!(inventory::parse(&page).unwrap_err().to_string().contains("the version \"2\""));
}

#[test]
fn a_change_of_the_ca_and_its_directions_open() {
    let rotation = Rotation::of(&SECOND.named(names::CA_ROTATION)).unwrap();
    let trust = |name| Keypair::from_secret(&SECOND.named(name), SECOND.time()).unwrap().chain.as_trust();
    assert_eq!([&rotation.old, &rotation.new], [&trust(names::CA_SECRET), &trust(names::CA_ROTATION)]);
    assert!(rotation.stage == RotationStage::TrustBoth && rotation.bridge.is_some());

    let map: ConfigMap = SECOND.named(Directions::NAME);
    let text = config_text(&map, Directions::KEY).unwrap();
    let directions = Directions::parse(text).unwrap();
    assert_eq!((&*directions.text(), &directions.authorities), (text, &rotation.old.and(&rotation.new)));
    assert!(directions.is_changing && directions.is_former("https://old.example.com"));
}
