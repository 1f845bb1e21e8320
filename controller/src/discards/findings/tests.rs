use super::*;

const KIND: &str = "GlobalNetworkPolicy";

struct Scenario {
    findings: DiscardFindings,
    objects: Objects,
    progress: StoreRevisions,
    now: Instant,
}

impl Scenario {
    fn new() -> Self {
        let progress = StoreRevisions { latest: 5, attentive_since: Some(5), ..StoreRevisions::default() };
        Self { findings: DiscardFindings::default(), objects: Objects::new(), progress, now: Instant::now() }
    }

    fn write(&mut self, name: &str, version: u64) -> &mut WrittenObject {
        let written = WrittenObject { version, is_withheld: false, naming: TyphaNaming::Plain };
        self.objects.entry(name.to_owned()).insert_entry(written).into_mut()
    }

    fn watch(&mut self, revision: u64) -> &mut KindRevisions {
        let watch = self.progress.watches.entry(KIND.to_owned()).or_default();
        watch.highest = watch.highest.max(revision);
        watch
    }

    fn hold(&mut self, name: &str, revision: u64) {
        let watch = self.watch(revision);
        watch.discarded.remove(name);
        watch.objects.insert(name.to_owned(), revision);
    }

    fn discard(&mut self, name: &str, revision: u64) {
        self.watch(revision).discarded.insert(name.to_owned(), revision);
    }

    fn look(&mut self) -> Doubt {
        self.now += Duration::from_secs(1);
        self.findings.weigh(KIND, &self.objects, Some(&self.progress), self.now)
    }

    fn named(&self) -> Vec<String> {
        self.findings.list().objects.into_iter().map(|named| named.name).collect()
    }

    /// What is named after a minute of looks.
    fn settled(&mut self) -> Vec<String> {
        for _ in 0..60 {
            self.look();
        }
        self.named()
    }
}

#[test]
fn no_valid_object_is_named() {
    let mut scenario = Scenario::new();
    scenario.write("default.prefixed", 1);
    scenario.hold("prefixed", 1);
    scenario.write("team/bare", 2);
    scenario.hold("team/default.bare", 2);
    scenario.write("staged-deletion", 3).is_withheld = true;
    scenario.write("copy", 4).naming = TyphaNaming::Renamed("original".into());
    scenario.hold("original", 4);
    scenario.write("annotated", 9);
    scenario.hold("annotated", 4);
    assert_eq!((scenario.settled(), scenario.look()), (vec![], Doubt::None));

    // Typha's watch of this kind is stuck, and its others are not.
    scenario.write("new", 10);
    scenario.write("mended", 11);
    scenario.discard("mended", 6);
    scenario.progress.latest = 100;
    assert_eq!((scenario.settled(), scenario.look()), (vec![], Doubt::Lagging));

    // When Typha lists afresh, a later write can come first.
    scenario.hold("mended", 11);
    assert_eq!((scenario.look(), scenario.named()), (Doubt::Confirming, vec![]));
    scenario.hold("new", 10);
    assert!(scenario.settled().is_empty());
}

#[test]
fn an_edit_is_named_at_once_and_until_a_replica_has_the_mended_version() {
    let mut scenario = Scenario::new();
    scenario.hold("db", 6);
    let lagging = scenario.progress.clone();
    scenario.write("db", 7);
    scenario.discard("db", 7);
    assert_eq!((scenario.look(), scenario.named()), (Doubt::None, vec!["db".into()]));

    scenario.findings = DiscardFindings::new(scenario.findings.list());
    scenario.findings.weigh(KIND, &scenario.objects, None, scenario.now);
    scenario.progress = StoreRevisions { latest: 8, ..lagging };
    assert_eq!(scenario.settled(), ["db"]);
    scenario.progress = StoreRevisions::default();
    scenario.write("db", 9);
    assert_eq!(scenario.settled(), ["db"]);
    scenario.hold("db", 9);
    assert_eq!((scenario.look(), scenario.named().len()), (Doubt::Confirming, 1));
    assert!(scenario.settled().is_empty());
}

#[test]
fn what_a_snapshot_lacks_is_named_until_it_is_deleted() {
    let mut scenario = Scenario::new();
    scenario.progress.attentive_since = None;
    scenario.write("default.db", 6);
    scenario.write("db", 2);
    scenario.hold("db", 2);
    scenario.write("nowhere", 9).naming = TyphaNaming::Broken;
    assert_eq!((scenario.settled(), scenario.look()), (vec!["nowhere".into()], Doubt::NeedsLaterWrite));
    scenario.progress.attentive_since = Some(7);
    assert_eq!(scenario.settled(), ["default.db", "nowhere"]);
    scenario.findings.weigh(KIND, &Objects::new(), None, scenario.now);
    assert!(scenario.named().is_empty());
}

#[test]
fn a_tenant_crowds_out_no_global_object() {
    let mut scenario = Scenario::new();
    for (version, name) in (10..).zip((0..100).map(|number| format!("team/{number}")).chain(["zoo".to_owned()])) {
        scenario.write(&name, version);
        scenario.discard(&name, version);
    }
    let named = scenario.settled();
    assert_eq!((&*named[0], named.len(), scenario.findings.list().more), ("zoo", MAX_NAMED, 101 - MAX_NAMED));
}
