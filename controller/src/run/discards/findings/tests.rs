use super::*;

const KIND: &str = "GlobalNetworkPolicy";

struct Desk {
    findings: Findings,
    objects: Objects,
    progress: Progress,
    now: Instant,
}

impl Desk {
    fn new() -> Self {
        let progress = Progress { latest: 5, attentive_since: Some(5), ..Progress::default() };
        Self { findings: Findings::default(), objects: Objects::new(), progress, now: Instant::now() }
    }

    fn write(&mut self, name: &str, version: u64) -> &mut Written {
        let written = Written { version, is_withheld: false, reading: Reading::Plain };
        self.objects.entry(name.to_owned()).insert_entry(written).into_mut()
    }

    fn watch(&mut self, revision: u64) -> &mut Watch {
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
    let mut desk = Desk::new();
    desk.write("default.prefixed", 1);
    desk.hold("prefixed", 1);
    desk.write("team/bare", 2);
    desk.hold("team/default.bare", 2);
    desk.write("staged-deletion", 3).is_withheld = true;
    desk.write("copy", 4).reading = Reading::Renamed("original".into());
    desk.hold("original", 4);
    desk.write("annotated", 9);
    desk.hold("annotated", 4);
    assert_eq!((desk.settled(), desk.look()), (vec![], Doubt::None));

    // Typha's watch of this kind is stuck, and its others are not.
    desk.write("new", 10);
    desk.write("mended", 11);
    desk.discard("mended", 6);
    desk.progress.latest = 100;
    assert_eq!((desk.settled(), desk.look()), (vec![], Doubt::Lagging));

    // When Typha lists afresh, a later write can come first.
    desk.hold("mended", 11);
    assert_eq!((desk.look(), desk.named()), (Doubt::Confirming, vec![]));
    desk.hold("new", 10);
    assert!(desk.settled().is_empty());
}

#[test]
fn an_edit_is_named_at_once_and_until_a_replica_has_the_mended_version() {
    let mut desk = Desk::new();
    desk.hold("db", 6);
    let lagging = desk.progress.clone();
    desk.write("db", 7);
    desk.discard("db", 7);
    assert_eq!((desk.look(), desk.named()), (Doubt::None, vec!["db".into()]));

    desk.findings = Findings::new(desk.findings.list());
    desk.findings.weigh(KIND, &desk.objects, None, desk.now);
    desk.progress = Progress { latest: 8, ..lagging };
    assert_eq!(desk.settled(), ["db"]);
    desk.progress = Progress::default();
    desk.write("db", 9);
    assert_eq!(desk.settled(), ["db"]);
    desk.hold("db", 9);
    assert_eq!((desk.look(), desk.named().len()), (Doubt::Confirming, 1));
    assert!(desk.settled().is_empty());
}

#[test]
fn what_a_snapshot_lacks_is_named_until_it_is_deleted() {
    let mut desk = Desk::new();
    desk.progress.attentive_since = None;
    desk.write("default.db", 6);
    desk.write("db", 2);
    desk.hold("db", 2);
    desk.write("nowhere", 9).reading = Reading::Broken;
    assert_eq!((desk.settled(), desk.look()), (vec!["nowhere".into()], Doubt::NeedsLaterWrite));
    desk.progress.attentive_since = Some(7);
    assert_eq!(desk.settled(), ["default.db", "nowhere"]);
    desk.findings.weigh(KIND, &Objects::new(), None, desk.now);
    assert!(desk.named().is_empty());
}

#[test]
fn a_tenant_crowds_out_no_global_object() {
    let mut desk = Desk::new();
    for (version, name) in (10..).zip((0..100).map(|number| format!("team/{number}")).chain(["zoo".to_owned()])) {
        desk.write(&name, version);
        desk.discard(&name, version);
    }
    let named = desk.settled();
    assert_eq!((&*named[0], named.len(), desk.findings.list().more), ("zoo", MAX_NAMED, 101 - MAX_NAMED));
}
