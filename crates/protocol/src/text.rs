//! Text that came from a peer.

/// A peer's text, cut to the length of a host name and fit to log.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(253)]).replace(char::is_control, "\u{fffd}")
}
