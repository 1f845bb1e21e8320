use super::*;

/// A shop of 20 roles, in which every role is monitored.
fn shop() -> TestFleet {
    let roles = "lb 4, web 40, api 24, auth 6, search 9, worker 30, billing 4, mail 2, cache 6, queue 3, db 3, db-replica 6, \
                 storage 12, analytics 8, dns 2, logs 5, monitoring 2, bastion 1, ci 4, backup 1";
    let roles = Vec::from_iter(
        roles.split(", ").filter_map(|role| role.split_once(' ')).map(|(role, hosts)| (role, hosts.parse().unwrap())),
    );
    let mut site = TestFleet::new(&roles);
    let talks = "lb web 80, lb web 443, lb api 8443, web api 8443, web auth 8443, web cache 6379, web search 9200, \
                 api auth 8443, api db 5432, api db-replica 5432, api cache 6379, api queue 5672, api search 9200, \
                 api billing 8443, api storage 9000, auth db 5432, auth cache 6379, worker queue 5672, worker db 5432, \
                 worker storage 9000, worker mail 25, worker api 8443, billing db 5432, billing mail 25, db-replica db 5432, \
                 search search 9300, analytics db-replica 5432, analytics storage 9000, backup db 5432, backup storage 9000, \
                 bastion web 22, bastion api 22, bastion db 22, bastion ci 22, ci storage 9000, ci worker 22, web dns 53, \
                 api dns 53, worker dns 53, mail dns 53, web logs 5044, api logs 5044, worker logs 5044, lb logs 5044";
    for talk in talks.split(", ").map(|talk| Vec::from_iter(talk.split(' '))) {
        site.connect([&format!("{}-1", talk[0]), &format!("{}-2", talk[1])], talk[2].parse().unwrap(), 1000);
    }
    for (role, _) in roles.iter().filter(|(role, _)| *role != "monitoring") {
        site.connect(["monitoring-1", &format!("{role}-1")], 9100, 500);
    }
    deny(site.report("db-1", ["web-3", "db-1"], 5432, 12));
    site.report("billing-1", ["analytics-1", "billing-1"], 8443, 3).key.allowed = false;
    site.report("cache-1", ["ci-1", "cache-1"], 11211, 3).tally.answered = 0;
    (1..100).for_each(|port| deny(site.report("lb-1", ["203.0.113.66", "lb-1"], port, 1)));
    site.fail("web-7", "it is not connected");
    site
}

fn attribute(element: &str, name: &str) -> f64 {
    element.split_once(&format!(" {name}=\"")).unwrap().1.split('"').next().unwrap().parse().unwrap()
}

/// It checks that no text touches another or leaves the picture, and that no line passes through a box.
fn texts_of(map: &str) -> Vec<&str> {
    let elements = |start: &'static str| map.lines().filter(move |line| line.starts_with(start));
    let (mut texts, mut areas) = (Vec::new(), Vec::<[f64; 4]>::new());
    for element in elements("<text") {
        let text = element.split(['>', '<']).nth(2).unwrap();
        let [x, y, size] = ["x", "y", "font-size"].map(|name| attribute(element, name));
        let area =
            [x, x + crate::map::text_width(text, size, element.contains("bold")), y - 0.8 * size, y + 0.2 * size];
        assert!(area[1] <= attribute(map, "width") && area[3] <= attribute(map, "height"), "{text}");
        assert!(
            !areas.iter().any(|it| it[0] < area[1] && area[0] < it[1] && it[2] < area[3] && area[2] < it[3]),
            "{text}"
        );
        areas.push(area);
        texts.push(text);
    }
    let lanes =
        elements("<path").filter_map(|path| path.strip_prefix("<path d=\"M")?.split('"').next()?.split_once('H'));
    for ((start, y), end) in lanes.map(|(start, end)| (start.split_once(' ').unwrap(), end)) {
        let [start, y, end] = [start, y, end].map(|number| number.parse::<f64>().unwrap());
        for frame in elements("<rect x") {
            let [left, top, height] = ["x", "y", "height"].map(|name| attribute(frame, name));
            assert!(left != start.min(end) || !(top..top + height).contains(&y), "{frame}");
        }
    }
    texts
}

#[test]
fn a_map_of_twenty_roles_shows_them_all_and_nothing_overlaps() {
    let map = shop().printout("--map m").map.unwrap();
    let texts = texts_of(&map);
    assert_eq!(texts.iter().filter(|text| text.starts_with("role=")).count(), 20);
    for text in [
        "40 hosts, 1 did not answer",
        "TCP 80, 443",
        "scan TCP 1-99",
        "denied: web",
        "No answer from web-7: it is not connected.",
    ] {
        assert!(texts.contains(&text), "{text} is not in {texts:?}");
    }
    assert!(!map.contains("leaves out") && !map.contains("all others"));
}

#[test]
fn a_map_says_what_did_not_fit() {
    let names = Vec::from_iter((0..40).map(|number| format!("r{number}")));
    let mut site = TestFleet::new(&Vec::from_iter(names.iter().map(|name| (&**name, 1))));
    for (from, step) in (0..40).flat_map(|from| [1, 2, 7, 11, 13].map(|step| (from, step))) {
        site.connect([&format!("r{from}-1"), &format!("r{}-1", (from + step) % 40)], 80, 1 + from);
    }
    let map = site.survey(&mut view("--map m"), false).map.unwrap();
    let texts = texts_of(&map).join(" ");
    assert!(texts.contains("11 roles and peers share") && texts.contains("The map leaves out"), "{texts}");
}
