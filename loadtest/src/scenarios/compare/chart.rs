//! The ratios as bars.

use crate::figures::rounded;

const LABELS: f64 = 260.0;
const BARS: f64 = 400.0;
const ROW: usize = 30;
const TOP: usize = 48;
/// The key and the label of each bar.
const FIGURES: [(&str, &str); 8] = [
    ("rss_kib_per_host", "RSS per host at rest"),
    ("peak_rss_mib", "Peak RSS"),
    ("lasting_cores_at_rest", "CPU at rest"),
    ("cpu_ms_per_change", "CPU for one change, whole fleet"),
    ("kb_per_join", "Bytes for a first join"),
    ("burst_p99_ms", "p99 latency at 50 updates a second"),
    ("cpu_ms_per_join", "CPU per first join"),
    ("cpu_ms_per_reconnect", "CPU per reconnect"),
];

/// An SVG with a background of its own, so that it reads on a light page and on a dark one.
pub fn draw(subject: &str, gain_of: impl Fn(&str) -> Option<f64>) -> String {
    let gains = Vec::from_iter(FIGURES.into_iter().filter_map(|(key, label)| Some((label, gain_of(key)?))));
    let (most, height) = (gains.iter().map(|(_, gain)| *gain).fold(1.0, f64::max), TOP + ROW * gains.len() + 8);
    let bar = |(row, (label, gain)): (usize, &(&str, f64))| {
        let (top, width) = (TOP + ROW * row, BARS * gain.max(0.0) / most);
        format!(
            "<text x=\"{}\" y=\"{line}\" text-anchor=\"end\">{label}</text>\n\
             <rect x=\"{LABELS}\" y=\"{top}\" width=\"{width:.1}\" height=\"20\" fill=\"#b45309\"/>\n\
             <text x=\"{:.1}\" y=\"{line}\">{}×</text>\n",
            LABELS - 10.0,
            LABELS + width + 6.0,
            rounded(*gain),
            line = top + 15,
        )
    };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"730\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"13\" fill=\"#1f2328\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#fff\"/>\n\
         <text x=\"16\" y=\"28\" font-size=\"15\" font-weight=\"bold\">Times better than stock Typha, at {subject}</text>\n\
         {}</svg>\n",
        String::from_iter(gains.iter().enumerate().map(bar)),
    )
}
