//! The limit that a hit is measured against: one read and one write for each request, on tokio,
//! with no parsing. Usage: `bare PORT BODY_BYTES`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let numbers: Vec<usize> =
        std::env::args().skip(1).map(|word| word.parse()).collect::<Result<_, _>>()?;
    let [port, size] = numbers[..] else { anyhow::bail!("usage: bare PORT BODY_BYTES") };
    let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {size}\r\n\r\n{}", "x".repeat(size))
        .leak()
        .as_bytes();
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", u16::try_from(port)?)).await?;
    loop {
        let (mut socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        tokio::spawn(async move {
            let mut request = [0; 4096];
            while socket.read(&mut request).await? > 0 {
                socket.write_all(response).await?;
            }
            std::io::Result::Ok(())
        });
    }
}
