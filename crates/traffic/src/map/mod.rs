//! The picture of who talks to whom.
//!
//! Each role is a box, and each of its rows is a set of ports with the roles that connect to them. So the lines between
//! boxes need no labels, and they pass between the boxes of a column, never through one.

mod columns;
mod graph;
mod layout;
mod lettering;
mod svg;

#[cfg(test)]
pub(crate) use self::lettering::width as text_width;
use crate::{
    account::{MAX_NAMED_HOSTS, SurveyAccount},
    fold::FlowFold,
    lines::{self, Shortening},
    parties::PartyBook,
};

/// A whole SVG document.
pub(crate) fn draw(fold: &FlowFold, parties: &PartyBook, account: &SurveyAccount) -> String {
    let (lines, mut notes) = lines::of(fold, parties, Shortening::ForMap);
    notes.extend(lines.is_empty().then(|| "There are no flows to draw.".to_owned()));
    let graph = graph::TalkGraph::of(&lines, parties, account);
    notes.extend(graph.omissions.iter().cloned().chain(account.warnings(MAX_NAMED_HOSTS)));
    svg::document(&graph, &layout::MapLayout::of(&graph), &account.summary(), &notes)
}
