//! The map as SVG, with no script, style sheet or link.

use serval_cli::xml_text;
use serval_flows::PeerKind;

use super::{
    graph::{ArrowStyle, MapBox, MapRow, TalkGraph},
    layout::{ARROW_DEPTH, CAPTION_HEIGHT, HEADER_HEIGHT, MapAnchor, MapLayout, MapPiece},
    lettering::{BOX_TEXT_WIDTH, CAPTION_SIZE, fitted, width},
};
use crate::{
    wording::{breadth_mark, services_text},
    words::{amount, wrapped},
};

const BOX_WIDTH: f64 = BOX_TEXT_WIDTH + 2.0 * PADDING;
const COLUMN_GAP: f64 = 130.0;
const PADDING: f64 = 10.0;
const MARGIN: f64 = 32.0;
/// It holds the lines that turn around.
const SIDE_MARGIN: f64 = 64.0;
/// The legend needs it.
const MIN_WIDTH: f64 = 968.0;
const BOXES_TOP: f64 = 148.0;
const ARROWHEAD: f64 = 11.0;
const NOTE_HEIGHT: f64 = 19.0;

const INK: &str = "#1c2430";
const FAINT_INK: &str = "#566070";
const RED: &str = "#c62828";
const AMBER: &str = "#9a5b00";
/// They help the eye along a sender's lines, and mean nothing. None is red or grey.
const SENDER_COLOURS: [&str; 8] =
    ["#1f6fc4", "#1b8a5a", "#8a4fc7", "#c27a00", "#0e93a8", "#b8479b", "#6b8e1e", "#4552b8"];

/// A text's size, whether it is bold, and its colour.
type Lettering = (f64, bool, &'static str);

struct SvgCanvas {
    elements: String,
    colours: Vec<&'static str>,
}

/// Each box's colour. Those that send the most arrows differ.
fn colours(graph: &TalkGraph) -> Vec<&'static str> {
    let arrows = graph.arrows();
    let sent =
        Vec::from_iter((0..graph.boxes.len()).map(|own| (arrows.iter().filter(|it| it.from == own).count(), own)));
    let rank = |own| sent.iter().filter(|other| *other > own).count();
    sent.iter().map(|own| SENDER_COLOURS[rank(own) % SENDER_COLOURS.len()]).collect()
}

pub(super) fn document(graph: &TalkGraph, layout: &MapLayout, summary: &str, notes: &[String]) -> String {
    let drawn = layout.columns() as f64 * (BOX_WIDTH + COLUMN_GAP) - COLUMN_GAP;
    let full_width = MIN_WIDTH.max(drawn + 2.0 * SIDE_MARGIN);
    let left = |slot: usize| (full_width - drawn) / 2.0 + layout.slots[slot].column as f64 * (BOX_WIDTH + COLUMN_GAP);
    let room = full_width - 2.0 * MARGIN;
    let mut canvas = SvgCanvas { elements: String::new(), colours: colours(graph) };
    canvas.text(MARGIN, 42.0, "Who talks to whom", (20.0, true, INK), room);
    canvas.text(MARGIN, 64.0, summary, (13.0, false, FAINT_INK), room);
    canvas.legend(96.0);
    let mut pieces = Vec::from_iter(&layout.pieces);
    pieces.sort_by_key(|piece| (piece.style, piece.weight >= 1.0));
    for piece in pieces {
        let point = |end: MapAnchor| {
            let inset = if matches!(end, MapAnchor::Row(..)) { -ARROWHEAD } else { 0.0 };
            (left(end.slot()) + if end.is_on_the_right() { BOX_WIDTH } else { inset }, BOXES_TOP + layout.y(end))
        };
        canvas.piece(piece, piece.ends.map(point));
    }
    for (number, own) in graph.boxes.iter().enumerate() {
        let (x, slot) = (left(number), &layout.slots[number]);
        canvas.frame(own, canvas.colours[number], x, BOXES_TOP + slot.top, slot.height);
        for (place, row) in own.rows.iter().enumerate() {
            canvas.row(graph, number, row, x, BOXES_TOP + layout.y(MapAnchor::Row(number, place)));
        }
    }
    let mut y = BOXES_TOP + layout.slots.iter().map(|slot| slot.top + slot.height).fold(0.0, f64::max) + MARGIN;
    for line in notes.iter().flat_map(|note| wrapped(note, (room / 8.0) as usize)) {
        y += NOTE_HEIGHT;
        canvas.text(MARGIN + if line.starts_with(' ') { 14.0 } else { 0.0 }, y, line.trim(), (13.0, false, INK), room);
    }
    let height = y + MARGIN;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{full_width}\" height=\"{height}\" viewBox=\"0 0 {full_width} \
         {height}\" font-family=\"system-ui, Helvetica, Arial, sans-serif\">\n<title>Who talks to whom</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
        canvas.elements
    )
}

impl SvgCanvas {
    fn add(&mut self, element: String) {
        self.elements.extend([&element, "\n"]);
    }

    /// Returns where it ends.
    fn text(&mut self, x: f64, y: f64, text: &str, (size, is_bold, colour): Lettering, room: f64) -> f64 {
        let (text, weight) = (fitted(text, size, is_bold, room), if is_bold { " font-weight=\"bold\"" } else { "" });
        self.add(format!(
            r#"<text x="{x:.0}" y="{y}" font-size="{size}"{weight} fill="{colour}">{}</text>"#,
            xml_text(&text)
        ));
        x + width(&text, size, is_bold)
    }

    fn line(&mut self, path: &str, style: ArrowStyle, sender: Option<usize>, weight: f64) {
        let (colour, stroke) = match style {
            ArrowStyle::Answered => (sender.map_or(INK, |sender| self.colours[sender]), r#"stroke-width="1.7""#),
            ArrowStyle::Unanswered => {
                (FAINT_INK, r#"stroke-width="1.8" stroke-dasharray="0.1 5" stroke-linecap="round""#)
            }
            ArrowStyle::Denied => (RED, r#"stroke-width="1.8" stroke-dasharray="8 5""#),
        };
        self.add(format!(r#"<path d="{path}" fill="none" stroke="{colour}" stroke-opacity="{weight}" {stroke}/>"#));
    }

    /// An arrowhead, a hollow one or a cross, which ends at this point.
    fn tip(&mut self, x: f64, y: f64, style: ArrowStyle) {
        self.add(match style {
            ArrowStyle::Answered => format!(r#"<path d="M{x} {y}l-11 -5v10z" fill="{INK}"/>"#),
            ArrowStyle::Unanswered => {
                format!(r##"<path d="M{x} {y}m-1 0l-10 -5v10z" fill="#fff" stroke="{FAINT_INK}"/>"##)
            }
            ArrowStyle::Denied => {
                format!(r#"<path d="M{x} {y}m-13 -5l10 10m0 -10l-10 10" stroke="{RED}" stroke-width="2.6"/>"#)
            }
        });
    }

    fn legend(&mut self, y: f64) {
        let lettering = (12.0, false, INK);
        let mut x = MARGIN;
        let styles = [
            (ArrowStyle::Answered, "answered"),
            (ArrowStyle::Unanswered, "allowed, no answer"),
            (ArrowStyle::Denied, "denied"),
        ];
        for (style, meaning) in styles {
            self.line(&format!("M{x:.0} {y}h34"), style, None, 1.0);
            self.tip(x.round() + 45.0, y, style);
            x = self.text(x + 52.0, y + 4.0, meaning, lettering, MIN_WIDTH) + 22.0;
        }
        x = self.text(x, y + 4.0, "!", (13.0, true, AMBER), MIN_WIDTH) + 6.0;
        self.text(x, y + 4.0, "the kernel did otherwise than policy says", lettering, MIN_WIDTH);
        let hint = "An arrow runs from who connects to the ports that it reaches. It has its sender's colour, and is pale if many are alike.";
        self.text(MARGIN, y + 24.0, hint, (12.0, false, FAINT_INK), MIN_WIDTH - 2.0 * MARGIN);
    }

    fn piece(&mut self, piece: &MapPiece, [(x1, y1), (x2, y2)]: [(f64, f64); 2]) {
        let [from, to] = piece.ends;
        let is_lane = matches!(from, MapAnchor::LaneLeft(_) | MapAnchor::LaneRight(_)) && from.slot() == to.slot();
        let reach = match from.is_on_the_right() == to.is_on_the_right() {
            true => (24.0 + (y1 - y2).abs() / 8.0).min(SIDE_MARGIN - ARROWHEAD).round(),
            false => ((x1 - x2).abs() / 2.0).round(),
        };
        let [out, back] = piece.ends.map(|end| if end.is_on_the_right() { reach } else { -reach });
        let way = if is_lane { format!("H{x2}") } else { format!("C{} {y1} {} {y2} {x2} {y2}", x1 + out, x2 + back) };
        self.line(&format!("M{x1} {y1}{way}"), piece.style, piece.sender, piece.weight);
    }

    fn frame(&mut self, own: &MapBox, colour: &'static str, x: f64, y: f64, height: f64) {
        let MapBox { title, subtitle, unanswered, kind, .. } = own;
        // Hosts are what the map is about, so other peers are paler and rounder.
        let (radius, tint, edge) = if *kind == Some(PeerKind::Host) { (3, 0.14, 1.6) } else { (12, 0.0, 1.0) };
        let shape = format!(r#"x="{x}" y="{y}" width="{BOX_WIDTH}" rx="{radius}""#);
        self.add(format!("<g><title>{}</title>", xml_text(&format!("{title}: {subtitle}"))));
        self.add(format!(r##"<rect {shape} height="{height}" fill="#fff" stroke="{colour}" stroke-width="{edge}"/>"##));
        self.add(format!(r#"<rect {shape} height="{HEADER_HEIGHT}" fill="{colour}" fill-opacity="{tint}"/>"#));
        let size = if width(title, 14.0, true) <= BOX_TEXT_WIDTH { 14.0 } else { 11.0 };
        self.text(x + PADDING, y + 19.0, title, (size, true, INK), BOX_TEXT_WIDTH);
        let (subtitle, ink) = match unanswered {
            0 => (subtitle.clone(), FAINT_INK),
            _ => (format!("{subtitle}, {} did not answer", amount(*unanswered as u64)), AMBER),
        };
        self.text(
            x + PADDING,
            y + 35.0,
            &subtitle,
            (if width(&subtitle, 11.0, false) <= BOX_TEXT_WIDTH { 11.0 } else { 9.0 }, false, ink),
            BOX_TEXT_WIDTH,
        );
        self.add("</g>".to_owned());
    }

    /// `y` is where its arrow ends.
    fn row(&mut self, graph: &TalkGraph, receiver: usize, row: &MapRow, x: f64, y: f64) {
        let MapRow { ports, senders, caption } = row;
        let colour = match ports.style {
            ArrowStyle::Answered => INK,
            ArrowStyle::Unanswered => FAINT_INK,
            ArrowStyle::Denied => RED,
        };
        if senders.iter().any(|(sender, _)| *sender == receiver) {
            self.line(&format!("M{x} {}h-11c-14 0 -14 -14 0 -14", y + 14.0), ports.style, Some(receiver), 1.0);
        }
        let mark = breadth_mark(ports.breadth);
        let each = senders.iter().map(|(sender, count)| format!("{} ({})", graph.boxes[*sender].title, amount(*count)));
        let all_ports = services_text(&ports.services, |text| text.len() < 1000);
        let hint = format!("{mark}{all_ports}, {} {}", ports.style.lead(), Vec::from_iter(each).join(", "));
        self.add(format!("<g><title>{}</title>", xml_text(&hint)));
        self.add(format!(r##"<path d="M{x} {}m1 0h{}" stroke="#d9dee6"/>"##, y - ARROW_DEPTH, BOX_WIDTH - 2.0));
        self.tip(x, y, ports.style);
        let room = if ports.disagrees { BOX_TEXT_WIDTH - PADDING } else { BOX_TEXT_WIDTH };
        let shown = services_text(&ports.services, |text| width(&format!("{mark}{text}"), 12.0, true) <= room);
        self.text(x + PADDING, y + 4.0, &format!("{mark}{shown}"), (12.0, true, colour), room);
        if ports.disagrees {
            self.text(x + BOX_WIDTH - PADDING - 6.0, y + 5.0, "!", (14.0, true, AMBER), PADDING);
        }
        for (place, line) in (1..).zip(caption) {
            let y = y + 5.0 + CAPTION_HEIGHT * f64::from(place);
            self.text(x + PADDING, y, line, (CAPTION_SIZE, false, FAINT_INK), BOX_TEXT_WIDTH);
        }
        self.add("</g>".to_owned());
    }
}
