//! A list of hosts, as spreadsheets and people save it. Rows are numbered as an editor numbers lines.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    path::Path,
};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serval_files::Files;
use serval_fleet::{account::host_name, endpoint_edits::is_setting};
use serval_plan::address::is_dns_name;

const MAX_HOSTS: usize = 100_000;
/// Each is a label of the HostEndpoint, which every host that admits this one is sent.
const MAX_FLOATING: usize = 64;
/// Room for a title and notes above the header.
const MAX_ROWS_ABOVE_HEADER: usize = 20;
const DELIMITERS: [u8; 4] = *b",;\t|";

pub const COLUMNS: [&str; 7] = ["HOST", "INTERFACE", "ADDRESSES", "LABELS", "DENY", "ROUTER", "FLOATING"];
/// What each of [`COLUMNS`] may be called, without case, spaces or punctuation.
const SPELLINGS: [&[&str]; 7] = [
    &["host", "hosts", "hostname", "hostnames", "name", "node", "nodename", "fqdn", "server"],
    &["interface", "interfacename", "nic"],
    &["addresses", "address", "ip", "ips", "ipaddress", "ipaddresses", "expectedips"],
    &["labels", "label"],
    &["deny"],
    &["router"],
    &["floating", "floatingip", "floatingips", "floatingaddress", "floatingaddresses"],
];

/// What is given for one host. A field that is empty says nothing.
#[derive(Debug, Clone, Default, Serialize)]
pub struct GivenHost {
    #[serde(rename = "host")]
    pub name: String,
    pub interface: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub labels: BTreeMap<String, String>,
    pub deny: Option<bool>,
    pub router: Option<bool>,
    /// An empty list says that the host has none.
    pub floating: Option<Vec<IpAddr>>,
    pub row: Option<u64>,
}

impl GivenHost {
    /// Whether something is given that only an endpoint can hold.
    pub fn needs_endpoint(&self) -> bool {
        self.interface.is_some()
            || self.all_addresses().next().is_some()
            || !self.labels.is_empty()
            || [self.deny, self.router].contains(&Some(true))
    }

    pub fn describes_endpoint(&self) -> bool {
        self.needs_endpoint() || self.deny.is_some() || self.router.is_some() || self.floating.is_some()
    }

    /// The floating ones too.
    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().chain(self.floating.iter().flatten()).copied()
    }

    /// For errors.
    pub fn place(&self) -> String {
        self.row.map_or(self.name.clone(), |row| format!("row {row} ({})", self.name))
    }

    pub fn cells(&self) -> [String; 7] {
        let joined = |addresses: &[IpAddr]| Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",");
        let labels: Vec<_> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        [
            self.name.clone(),
            self.interface.clone().unwrap_or_default(),
            joined(&self.addresses),
            labels.join(","),
            self.deny.unwrap_or_default().to_string(),
            self.router.unwrap_or_default().to_string(),
            joined(self.floating.as_deref().unwrap_or_default()),
        ]
    }
}

/// A column whose cells become the values of one label.
#[derive(Debug, Clone)]
pub struct LabelColumn {
    column: String,
    key: String,
}

pub fn label_column(text: &str) -> Result<LabelColumn, String> {
    let own_name = || Vec::from_iter(text.to_lowercase().split_whitespace()).join("-");
    let (column, key) =
        text.split_once('=').map_or_else(|| (text, own_name()), |(column, key)| (column, key.to_owned()));
    let (key, _) =
        label(&format!("{key}=")).map_err(|_| format!("{key:?} is no label's key: give one, as COLUMN=KEY"))?;
    Ok(LabelColumn { column: column.to_owned(), key })
}

/// How a list is read.
pub struct ListReader<'a> {
    /// It fills in what a row leaves empty.
    pub defaults: GivenHost,
    pub label_columns: &'a [LabelColumn],
    /// Whether a row that only says no to deny is meant to open an endpoint that exists.
    pub may_update: bool,
}

impl ListReader<'_> {
    /// `-` is standard input.
    pub fn file(&self, path: &Path) -> Result<Vec<GivenHost>> {
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        Files::default().parse(path, |text| parse(text, self))
    }

    pub fn checked(&self, mut host: GivenHost) -> Result<GivenHost, String> {
        if host.interface.is_none()
            && host.addresses.is_empty()
            && !self.may_update
            && self.defaults.deny != Some(false)
        {
            // Sheets have "no" in every row that is not denied.
            host.deny = host.deny.filter(|deny| *deny);
        }
        let floating = host.floating.as_deref_mut().unwrap_or_default();
        if floating.len() > MAX_FLOATING {
            return Err(format!("a host has at most {MAX_FLOATING} floating addresses, not {}", floating.len()));
        }
        for address in floating {
            // Calico reads an IPv4 address in IPv6's spelling as the IPv4 address, and the label must name that.
            *address = address.to_canonical();
        }
        Ok(host)
    }

    /// Where each of the label columns is among a header's cells, with its key.
    fn label_positions(&self, header: &[String]) -> Result<Vec<(usize, &str)>> {
        let find = |wanted: &LabelColumn| header.iter().position(|cell| plain(cell) == plain(&wanted.column));
        let missing = |wanted: &LabelColumn| anyhow!("--label-column: the list has no column {:?}", wanted.column);
        self.label_columns
            .iter()
            .map(|wanted| Ok((find(wanted).ok_or_else(|| missing(wanted))?, &*wanted.key)))
            .collect()
    }
}

pub fn interface(name: &str) -> Result<String, String> {
    let valid = name == "*" || (1..=15).contains(&name.len()) && name.chars().all(is_name_character);
    (valid && address(name).is_err())
        .then(|| name.to_owned())
        .ok_or_else(|| format!("{name:?} is neither an interface's name nor '*'"))
}

pub fn address(text: &str) -> Result<IpAddr, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not an IP address"))
}

pub fn label(pair: &str) -> Result<(String, String), String> {
    let is_word = |word: &str| {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        word.len() <= 63 && word.starts_with(is_edge) && word.ends_with(is_edge) && word.chars().all(is_name_character)
    };
    let is_key =
        |key: &str| key.split_once('/').map_or(is_word(key), |(domain, rest)| is_dns_name(domain) && is_word(rest));
    let parts = pair.split_once('=').filter(|(key, value)| is_key(key) && (value.is_empty() || is_word(value)));
    parts.map(|(key, value)| (key.into(), value.into())).ok_or_else(|| format!("{pair:?} is not a label, as key=value"))
}

/// A label that is not one of those that stand for a flag.
pub fn free_label(pair: &str) -> Result<(String, String), String> {
    let (key, value) = label(pair)?;
    if is_setting(&key) {
        return Err(format!("the label {key} is set by --deny, --router or --floating, and cannot be given"));
    }
    Ok((key, value))
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

struct ListRow {
    number: u64,
    cells: Vec<String>,
}

/// Without empty rows, comments, and empty cells at the end.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = ListRow> {
    let mut reader = csv::ReaderBuilder::new();
    let records = reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Text that is in memory and is UTF-8 gives a flexible reader nothing to fail on.
    records.into_records().flatten().filter_map(move |record| {
        let padding = |c: char| c.is_whitespace() || "\"'\u{200b}\u{1a}".contains(c);
        let mut cells: Vec<_> = record.iter().map(|cell| cell.trim_matches(padding).to_owned()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        // A record's position is that of the empty lines before it.
        let start = record.position()?;
        let skipped = text.as_bytes()[start.byte() as usize..].iter().take_while(|byte| **byte == b'\n').count();
        (!cells[0].starts_with('#')).then_some(ListRow { number: start.line() + skipped as u64, cells })
    })
}

/// A column's name without case, spaces or punctuation.
fn plain(cell: &str) -> String {
    cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Which of [`COLUMNS`] each cell names, if one of them names the host's.
fn header(row: &ListRow) -> Option<Vec<Option<usize>>> {
    let column = |cell: &String| SPELLINGS.iter().position(|spellings| spellings.contains(&plain(cell).as_str()));
    Some(row.cells.iter().map(column).collect::<Vec<_>>()).filter(|columns| columns.contains(&Some(0)))
}

fn parse(text: &str, reading: &ListReader<'_>) -> Result<Vec<GivenHost>> {
    ensure!(!text.starts_with("PK\u{3}\u{4}") && !text.contains('\0'), "it is not text: save the sheet as CSV");
    let headers = DELIMITERS.into_iter().flat_map(|delimiter| {
        let candidates = rows(text, delimiter).take(MAX_ROWS_ABOVE_HEADER).enumerate();
        // In a plain list, a host may be called "server".
        candidates.filter_map(move |(above, row)| {
            let columns = header(&row)
                .filter(|columns| above == 0 || columns.len() > 1 || row.cells[0].starts_with(['H', 'h']))?;
            Some((delimiter, row, columns))
        })
    });
    let best = headers.min_by_key(|(_, row, columns)| (usize::MAX - columns.iter().flatten().count(), row.number));
    let labelled = reading.label_positions(best.as_ref().map_or(&[], |(_, row, _)| &row.cells))?;
    let (delimiter, after, columns) = match best {
        Some((delimiter, row, columns)) => {
            for (position, (cell, column)) in row.cells.iter().zip(&columns).enumerate() {
                match column {
                    Some(known) if columns[..position].contains(column) => {
                        bail!("row {}: {cell:?} is a second column for {}", row.number, SPELLINGS[*known][0])
                    }
                    None if !cell.is_empty() && labelled.iter().all(|(at, _)| *at != position) => {
                        eprintln!("ignoring the column {cell:?}")
                    }
                    _ => {}
                }
            }
            if columns.len() == 1 {
                eprintln!("taking {:?} in row {} for a header, and not for a host", row.cells[0], row.number);
            }
            (delimiter, row.number, columns)
        }
        None => (DELIMITERS.into_iter().find(|byte| text.as_bytes().contains(byte)).unwrap_or(b','), 0, vec![Some(0)]),
    };

    let (mut hosts, mut seen) = (Vec::new(), HashMap::new());
    // Lists that were joined repeat their header.
    let is_host = |row: &ListRow| row.number > after && (columns.len() == 1 || header(row).as_ref() != Some(&columns));
    for row in rows(text, delimiter).filter(is_host) {
        let host = host(&row, &columns, &labelled, reading).map_err(|error| anyhow!("row {}: {error}", row.number))?;
        if let Some(first) = seen.insert(host.name.clone(), row.number) {
            bail!("row {}: {} is in row {first} too", row.number, host.name);
        }
        ensure!(hosts.len() < MAX_HOSTS, "row {}: a list holds at most {MAX_HOSTS} hosts", row.number);
        hosts.push(host);
    }
    ensure!(!hosts.is_empty(), "it lists no host");
    Ok(hosts)
}

fn host(
    row: &ListRow,
    columns: &[Option<usize>],
    labelled: &[(usize, &str)],
    reading: &ListReader<'_>,
) -> Result<GivenHost, String> {
    let defaults = &reading.defaults;
    if row.cells.len() > columns.len() {
        return Err(
            "it has more cells than there are columns: name each in a header row (host, interface, addresses, \
                    labels, deny, router, floating), and quote a cell that holds the separator"
                .into(),
        );
    }
    let cell = |column| {
        let found = columns.iter().zip(&row.cells).find(|(known, _)| **known == Some(column));
        found.map(|(_, cell)| cell.as_str()).filter(|cell| !["", "-"].contains(cell))
    };
    let words = |column| {
        cell(column)
            .unwrap_or_default()
            .split(|c: char| c.is_whitespace() || ",;".contains(c))
            .filter(|w| !w.is_empty())
    };
    let answer = |column: usize| match cell(column).map(str::to_ascii_lowercase).as_deref() {
        None => Ok(None),
        Some("true" | "yes" | "y" | "1" | "x") => Ok(Some(true)),
        Some("false" | "no" | "n" | "0") => Ok(Some(false)),
        Some(other) => Err(format!("{} must be yes or no, not {other:?}", SPELLINGS[column][0])),
    };
    let mut labels = defaults.labels.clone();
    labels.extend(words(3).map(free_label).collect::<Result<Vec<_>, _>>()?);
    for (position, key) in labelled {
        let value = row.cells.get(*position).filter(|cell| !["", "-"].contains(&cell.as_str()));
        labels.extend(value.map(|value| free_label(&format!("{key}={value}"))).transpose()?);
    }
    let host = GivenHost {
        name: host_name(cell(0).ok_or("it names no host")?)?,
        interface: cell(1).map(interface).transpose()?.or(defaults.interface.clone()),
        addresses: words(2).map(address).collect::<Result<_, _>>()?,
        labels,
        deny: answer(4)?.or(defaults.deny),
        router: answer(5)?.or(defaults.router),
        floating: match cell(6) {
            None => defaults.floating.clone(),
            Some(none) if none.eq_ignore_ascii_case("none") => Some(Vec::new()),
            Some(_) => Some(words(6).map(address).collect::<Result<_, _>>()?),
        },
        row: Some(row.number),
    };
    reading.checked(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>, String> {
        read_with(text, &[])
    }

    fn read_with(text: &str, label_columns: &[LabelColumn]) -> Result<Vec<String>, String> {
        let reading = ListReader { defaults: GivenHost::default(), label_columns, may_update: false };
        let hosts = parse(&serval_files::decode(text.as_bytes()), &reading).map_err(|error| error.to_string())?;
        Ok(hosts.iter().map(|host| host.cells()[..5].join("|")).collect())
    }

    #[test]
    fn every_way_of_saving_gives_the_same_hosts() {
        for text in [
            "host,interface,addresses,labels,deny\ndb-1,eth0,\"192.0.2.1,2001:db8::1\",a=b c=d,yes\nweb,,,,",
            "\u{feff}sep=;\r\nOur fleet;;\r\n;;\r\nIP address;Host Name;NIC;Labels;Deny;Owner\r\n\
             192.0.2.1, 2001:DB8::1;DB-1.;eth0;\"a=b\nc=d\";TRUE;Ops\r\n\r\n;web\r\n",
            "# comment\nHost\tInterface\tIPs\tLabels\tdeny\n db-1\u{a0}\teth0\t192.0.2.1 2001:db8::1\ta=b;c=d\tx\t\t\n\
             Host\tInterface\tIPs\tLabels\tdeny\nweb\t-\n",
        ] {
            assert_eq!(read(text).unwrap(), ["db-1|eth0|192.0.2.1,2001:db8::1|a=b,c=d|true", "web||||false"], "{text}");
        }
        assert_eq!(read("a\n\nserver\n").unwrap(), ["a||||false", "server||||false"]);
    }

    #[test]
    fn an_empty_cell_says_nothing_of_routing_or_floating_addresses() {
        let reading = ListReader { defaults: GivenHost::default(), label_columns: &[], may_update: false };
        let text = "Host;Router;Floating IP\na;YES;::ffff:192.0.2.9, 2001:db8::9\nb;no;None\nc;;-\n";
        let read =
            parse(text, &reading).unwrap().into_iter().map(|host| format!("{:?} {:?}", host.router, host.floating));
        assert_eq!(
            Vec::from_iter(read),
            ["Some(true) Some([192.0.2.9, 2001:db8::9])", "Some(false) Some([])", "None None"]
        );
    }

    #[test]
    fn chosen_columns_become_labels() {
        let columns = ["Data centre", "ROLE=example.com/role"].map(|text| label_column(text).unwrap());
        let read = |text| read_with(text, &columns);
        let hosts = read("Host;NIC;Role;Data Centre\na;*;db;ams-1\nb;*;-\n").unwrap();
        assert_eq!(hosts, ["a|*||data-centre=ams-1,example.com/role=db|false", "b|*|||false"]);
        assert!(
            read("host,nic,role,datacentre\na,*,a b,c\n").unwrap_err().starts_with("row 2: \"example.com/role=a b\"")
        );
        assert!(read("host,role\na,db\n").unwrap_err().contains("no column \"Data centre\""));
        assert!(label_column("Größe").is_err() && label_column("Größe=size").is_ok());
    }

    #[test]
    fn a_bad_row_is_named_by_its_number() {
        for (text, error) in [
            ("a\n\n\nb c\n", "row 4: \"b c\" is not a host name"),
            ("a\nb\nA\n", "row 3: a is in row 1 too"),
            ("a,eth0\n", "row 1: it has more cells"),
            ("host,ip\na,192.0.2.1,192.0.2.2\n", "row 2: it has more cells"),
            ("host,ip\na,192.0.2.256\n", "row 2: \"192.0.2.256\" is not an IP address"),
            ("host,ip\n,192.0.2.1\n", "row 2: it names no host"),
            ("host,name\n", "row 1: \"name\" is a second column for host"),
            ("host,labels\na,serval/forwarding=open\n", "row 2: the label serval/forwarding is set by"),
            ("host,router\na,192.0.2.1\n", "row 2: router must be yes or no"),
            ("host,floating\na,yes\n", "row 2: \"yes\" is not an IP address"),
            (&format!("host,floating\na,{}", "::1 ".repeat(65)), "row 2: a host has at most 64 floating addresses"),
            ("host,nic,labels\na,*,b\n", "row 2: \"b\" is not a label"),
            ("host,nic,deny\na,*,maybe\n", "row 2: deny must be yes or no"),
            ("default\n", "row 1: default is the name of an account"),
            ("host\n", "it lists no host"),
            ("PK\u{3}\u{4}", "it is not text"),
        ] {
            assert!(read(text).unwrap_err().starts_with(error), "{text}: {:?}", read(text));
        }
    }
}
