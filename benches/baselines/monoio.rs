//! The same on monoio. One task starts a whole round of sends before it waits, so they share a submission.

use anyhow::{Result, ensure};
use monoio::{IoUringDriver, RuntimeBuilder, io::AsyncWriteRent, net::TcpStream};
use serval_benches::{Broadcaster, ROUND};

fn main() -> Result<()> {
    let (mut broadcaster, mut clients, mut buffers) = (Broadcaster::start()?, Vec::new(), Vec::new());
    RuntimeBuilder::<IoUringDriver>::new().with_entries(2 * ROUND as u32).build()?.block_on(async {
        loop {
            // Nothing else is waiting to run.
            let message = broadcaster.next_message()?;
            for (socket, tls) in broadcaster.new_clients() {
                clients.push((TcpStream::from_std(socket)?, tls));
            }
            for round in clients.chunks_mut(ROUND) {
                let mut sends = Vec::with_capacity(ROUND);
                for (socket, tls) in round {
                    let mut buffer: Vec<u8> = buffers.pop().unwrap_or_default();
                    tls.seal(&message, &mut buffer)?;
                    sends.push(socket.write(buffer));
                }
                for send in sends {
                    let (sent, mut buffer) = send.await;
                    ensure!(sent? == buffer.len(), "a send was short");
                    buffer.clear();
                    buffers.push(buffer);
                }
            }
        }
    })
}
