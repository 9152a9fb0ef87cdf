//! A price in a file, a look-aside cache in front of it, and a test with an ordering bug behind it.
//!
//! A reader that misses the cache loads the file and then fills the cache. A writer updates the file
//! and then invalidates the cache. If the reader's fill arrives after the writer's invalidation, the
//! cache serves the old price for ever. The two are 50 ms apart here, so a plain loop never sees it.
//!
//! With `--fixed`, the cache refuses a fill that began before the last invalidation.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, process, thread};

#[derive(Default)]
struct Cache {
    price: Option<String>,
    invalidations: u32,
    checks_fills: bool,
}

impl Cache {
    fn answer(&mut self, request: &str) -> String {
        match request.split(' ').collect::<Vec<_>>()[..] {
            ["get"] => self.price.clone().unwrap_or_else(|| format!("miss {}", self.invalidations)),
            ["fill", _, began] if self.checks_fills && began != self.invalidations.to_string() => {
                "stale".into()
            }
            ["fill", price, _] => {
                self.price = Some(price.to_owned());
                "ok".into()
            }
            _ => {
                self.price = None;
                self.invalidations += 1;
                "ok".into()
            }
        }
    }
}

fn start_cache(checks_fills: bool) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let cache = Arc::new(Mutex::new(Cache { checks_fills, ..Cache::default() }));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let cache = Arc::clone(&cache);
            thread::spawn(move || -> io::Result<()> {
                let answer = read_line(&client).map(|request| cache.lock().unwrap().answer(&request))?;
                (&client).write_all(format!("{answer}\n").as_bytes())
            });
        }
    });
    Ok(address)
}

fn read_line(stream: &TcpStream) -> io::Result<String> {
    BufReader::new(stream).lines().next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}

fn ask(cache: SocketAddr, request: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(cache)?;
    stream.write_all(format!("{request}\n").as_bytes())?;
    read_line(&stream)
}

fn read_price(cache: SocketAddr, file: &Path) -> io::Result<String> {
    let answer = ask(cache, "get")?;
    let Some(began) = answer.strip_prefix("miss ") else { return Ok(answer) };
    let price = fs::read_to_string(file)?;
    ask(cache, &format!("fill {price} {began}"))?;
    Ok(price)
}

fn write_price(cache: SocketAddr, file: &Path, price: &str) -> io::Result<()> {
    let draft = file.with_extension("new");
    fs::write(&draft, price)?;
    fs::rename(draft, file)?;
    ask(cache, "invalidate").map(drop)
}

fn main() -> io::Result<()> {
    let cache = start_cache(env::args().any(|argument| argument == "--fixed"))?;
    let file = env::temp_dir().join(format!("price-{}", process::id()));
    fs::write(&file, "10")?;

    thread::scope(|scope| {
        let shopper = scope.spawn(|| read_price(cache, &file));
        thread::sleep(Duration::from_millis(50));
        write_price(cache, &file, "12")?;
        shopper.join().unwrap()
    })?;

    // Both are done, so whatever their order was, the new price must show.
    let price = read_price(cache, &file)?;
    fs::remove_file(file)?;
    if price != "12" {
        eprintln!("the price was set to 12, but the cache still serves {price}");
        process::exit(1);
    }
    Ok(())
}
