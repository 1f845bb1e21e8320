//! A report with one column for the whole stream and one for the scoped stream.

use serde_json::json;

use crate::figures::{Figures, median, rounded};

/// The values of `SERVAL_SCOPE`.
pub const SCOPES: [&str; 2] = ["cluster", "host"];

/// A figure's key in the JSON, its label, and its value in one round.
pub type Cell = (&'static str, &'static str, f64);

/// The rounds of each of [`SCOPES`]. Every round has the same figures.
#[derive(Default)]
pub struct Columns([Vec<Vec<Cell>>; 2]);

impl Columns {
    pub fn add(&mut self, scope: usize, round: Vec<Cell>) {
        self.0[scope].push(round);
    }

    pub fn report(&self, title: String) -> Figures {
        let mut figures = Figures::new(title);
        let line = |cells: [String; 3]| format!("{:>10}{:>10}{:>16}", cells[0], cells[1], cells[2]);
        figures.row("", line(["Cluster", "Host", "Cluster ÷ Host"].map(String::from)));
        for (row, (key, label, _)) in self.0.iter().flatten().next().into_iter().flatten().enumerate() {
            let rounds = self.0.each_ref().map(|rounds| Vec::from_iter(rounds.iter().map(|round| round[row].2)));
            let [cluster, host] = rounds.clone().map(|values| (!values.is_empty()).then(|| median(values)));
            let ratio = cluster.zip(host).map(|(cluster, host)| cluster / host);
            figures.row(label, line([cluster, host, ratio].map(|value| value.map_or("-".to_owned(), rounded))));
            figures.data(key, json!({"cluster": cluster, "host": host, "ratio": ratio, "rounds": rounds}));
        }
        figures
    }
}
