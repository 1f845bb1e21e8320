//! A host's report on the wire.

use serval_protocol::{
    WireError,
    codec::Decoder,
    limits::MAX_LIST,
    message::{self, Message},
};
use serval_report::{Fault, Faults, HostReport, MAX_REPORT_BYTES};

fn health(felix_version: &str, faults: &[Fault]) -> Message<'static> {
    let felix_version = Some(felix_version.to_owned()).filter(|version| !version.is_empty());
    Message::Report(
        HostReport { felix_version, faults: Some(faults.iter().copied().collect()), ..Default::default() }.into(),
    )
}

fn encoded(message: &Message<'_>) -> Vec<u8> {
    let mut stream = Vec::new();
    message::client_preamble(&mut stream);
    message.encode(&mut stream);
    stream
}

/// The one report in a client's stream.
fn decoded(stream: &[u8]) -> Result<Option<Message<'static>>, WireError> {
    let mut decoder = Decoder::from_client();
    decoder.push(stream);
    decoder.next(|message| match message {
        Message::Report(report) => Message::Report(report),
        other => panic!("{other:?}"),
    })
}

/// Overwrites the first `old` in `stream` with as many other bytes.
fn overwrite(stream: &mut [u8], old: &[u8], new: &[u8]) {
    let at = stream.windows(old.len()).position(|window| window == old).unwrap();
    stream[at..at + old.len()].copy_from_slice(new);
}

/// A report whose list claims `count` names and holds `names`, which our own encoder would never write.
fn report_listing(count: u8, names: &[&[u8]]) -> Vec<u8> {
    let counted = |bytes: &[u8]| [&[0xfe][..], &(bytes.len() as u16).to_be_bytes(), bytes].concat();
    // The second field is `Checked` and the third is the list.
    let mut fields = vec![2, 1, 1, count];
    names.iter().for_each(|name| fields.extend(counted(name)));
    fields.push(0);
    // The envelope is type 64, and the report in its one field is type 80.
    let envelope = [&[0xff, 128, 1][..], &counted(b"serval.FelixVersion"), &[0xff, 160], &counted(&fields), &[0]];
    let mut stream = Vec::new();
    message::client_preamble(&mut stream);
    stream.extend(counted(&envelope.concat()));
    stream
}

#[test]
fn a_report_comes_back_as_it_was_sent() {
    let each_alone = Fault::ALL.iter().map(|&fault| health("v3.32.0", &[fault]));
    let others = [health("", &[]), health("v3.32.0", Fault::ALL), Message::Report(Default::default())];
    for report in each_alone.chain(others) {
        assert_eq!(decoded(&encoded(&report)), Ok(Some(report)));
    }
}

#[test]
fn faults_are_listed_once_each_with_the_gravest_first() {
    let faults = Faults::from_iter([Fault::Other, Fault::FelixDown, Fault::NoPolicy, Fault::FelixDown]);
    assert_eq!(Vec::from_iter(faults.iter().map(Fault::name)), ["NoPolicy", "FelixDown", "Other"]);
    assert!(!faults.is_empty() && Faults::default().is_empty());
}

#[test]
fn a_name_that_is_not_known_reads_as_other() {
    for unknown in [&b"DiskFull"[..], b"felixdown", b"", b"\xff\x00", &[b'x'; 60_000]] {
        let stream = report_listing(2, &[unknown, b"FelixDown"]);
        assert_eq!(decoded(&stream), Ok(Some(health("", &[Fault::FelixDown, Fault::Other]))));
    }
}

#[test]
fn a_list_that_is_too_long_or_malformed_is_an_error() {
    let repeated = |count: usize| decoded(&report_listing(count as u8, &vec![&b"NoPolicy"[..]; count]));
    assert_eq!(repeated(MAX_LIST), Ok(Some(health("", &[Fault::NoPolicy]))));
    assert_eq!(repeated(MAX_LIST + 1), Err(WireError::TooLarge { what: "a list's length", limit: MAX_LIST }));

    let cut_short = report_listing(5, &[b"NoPolicy"]);
    // `Faults` is defined as a string, which is type 6, and not as a list of them, which is type 66.
    let mut wrong_type = report_listing(1, &[b"NoPolicy"]);
    overwrite(&mut wrong_type, b"Faults\x01\xff\x84", b"Faults\x01\xff\x0c");
    for stream in [cut_short, wrong_type] {
        assert!(matches!(decoded(&stream), Err(WireError::Gob(_))), "{:?}", decoded(&stream));
    }
}

#[test]
fn a_version_is_cut_to_the_length_of_a_name() {
    let report = health(&"v".repeat(10_000), &[]);
    assert_eq!(decoded(&encoded(&report)), Ok(Some(health(&"v".repeat(253), &[]))));
}

#[test]
fn details_that_are_too_long_or_unreadable_leave_the_faults_as_they_are() {
    let down = Some(Faults::from_iter([Fault::FelixDown]));
    let stuck = |length| {
        Message::Report(HostReport { faults: down, stuck: Some("x".repeat(length)), ..Default::default() }.into())
    };
    let longest = MAX_REPORT_BYTES - r#"{"stuck":""}"#.len();
    assert_eq!(decoded(&encoded(&stuck(longest))), Ok(Some(stuck(longest))));

    let mut unreadable = encoded(&stuck(1));
    overwrite(&mut unreadable, br#""x""#, b"123");
    for stream in [encoded(&stuck(longest + 1)), unreadable] {
        assert_eq!(decoded(&stream), Ok(Some(health("", &[Fault::FelixDown]))));
    }
}

#[test]
fn a_version_and_faults_are_no_details() {
    let has_details = |json: &str| {
        let details = HostReport::from_details(json.as_bytes());
        HostReport { felix_version: Some("v3.32.0".into()), faults: Some(Faults::default()), ..details }.has_details()
    };
    assert!(has_details(r#"{"trusts":[]}"#));
    for json in ["", "{}", r#"{"trusts":1}"#] {
        assert!(!has_details(json), "{json}");
    }
}
