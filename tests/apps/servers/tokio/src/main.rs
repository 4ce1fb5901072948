//! Echoes one connection on tokio's threads.

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let port = std::env::args().next_back().unwrap_or_default();
    let (peer, _) = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?.accept().await?;
    let (mut reader, mut writer) = peer.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await }).await?.map(drop)
}
