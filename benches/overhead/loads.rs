//! The programs that are measured. Each runs for a fixed time and returns its operations a second.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const SPAN: Duration = Duration::from_secs(1);
const FILE_SIZE: u64 = 64 << 20;

/// A name may end in ", 8 clients", which are threads with a folder each.
pub fn run(name: &str) -> f64 {
    let (name, clients) = name.strip_suffix(", 8 clients").map_or((name, 1), |name| (name, 8));
    let start = Barrier::new(clients);
    let client = |number: usize| {
        let folder = PathBuf::from(format!("client{number}"));
        fs::create_dir(&folder).unwrap();
        let rate =
            run_one(name, &Client { folder: &folder, size: FILE_SIZE / clients as u64, start: &start });
        fs::remove_dir_all(folder).unwrap();
        rate
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|number| scope.spawn(move || client(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

struct Client<'a> {
    folder: &'a Path,
    size: u64,
    start: &'a Barrier,
}

fn run_one(name: &str, client: &Client) -> f64 {
    let write = |file: &File, block: &mut [u8], at| file.write_all_at(block, at).unwrap();
    let read = |file: &File, block: &mut [u8], at| file.read_exact_at(block, at).unwrap();
    match name {
        "4 KiB write" => blocks(client, 4 << 10, Open::ReadWrite, write),
        "4 KiB write + fsync" => blocks(client, 4 << 10, Open::ReadWrite, |file, block, at| {
            write(file, block, at);
            file.sync_all().unwrap();
        }),
        "4 KiB warm read" => blocks(client, 4 << 10, Open::ForEachPass, read),
        "4 KiB read, kept open" => blocks(client, 4 << 10, Open::ReadOnly, read),
        "4 KiB read, O_RDWR" => blocks(client, 4 << 10, Open::ReadWrite, read),
        "1 MiB write" => blocks(client, 1 << 20, Open::ReadWrite, write),
        "1 MiB read" => blocks(client, 1 << 20, Open::ForEachPass, read),
        "create, stat, unlink" => rate(|step| {
            let name = client.folder.join(format!("file{step}"));
            File::create(&name)
                .and_then(|_| fs::metadata(&name))
                .and_then(|_| fs::remove_file(&name))
                .unwrap();
        }),
        "SQLite commit" => sqlite_commits(client.folder),
        "etcd put" => etcd_puts(client.folder),
        "lock, 8 threads" => locks(8),
        "lock, 8 of 500 threads" => {
            (0..492).for_each(|_| drop(thread::spawn(thread::park)));
            locks(8)
        }
        other => panic!("there is no load called {other}"),
    }
}

pub fn rate(mut step: impl FnMut(u64)) -> f64 {
    let (started, mut steps) = (Instant::now(), 0);
    while started.elapsed() < SPAN {
        step(steps);
        steps += 1;
    }
    steps as f64 / started.elapsed().as_secs_f64()
}

#[derive(PartialEq)]
enum Open {
    ReadWrite,
    ReadOnly,
    /// Read-only, and anew for each pass through the file.
    ForEachPass,
}

/// Works through a file again and again, after one pass that is not timed.
fn blocks(client: &Client, size: usize, how: Open, operation: impl Fn(&File, &mut [u8], u64)) -> f64 {
    let path = client.folder.join("data");
    fs::write(&path, vec![1; client.size as usize]).unwrap();
    let open = || File::options().read(true).write(how == Open::ReadWrite).open(&path).unwrap();
    let (mut file, mut block) = (open(), vec![2; size]);
    io::copy(&mut file, &mut io::sink()).unwrap();
    client.start.wait();
    rate(|step| {
        let offset = step * size as u64 % client.size;
        if offset == 0 && how == Open::ForEachPass {
            file = open();
        }
        operation(&file, &mut block, offset);
    })
}

fn sqlite_commits(folder: &Path) -> f64 {
    let database = rusqlite::Connection::open(folder.join("db")).unwrap();
    database
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (x)")
        .unwrap();
    rate(|_| assert_eq!(database.execute("INSERT INTO t VALUES (randomblob(100))", []), Ok(1)))
}

/// One at a time, over one connection to etcd's JSON gateway.
fn etcd_puts(folder: &Path) -> f64 {
    let mut etcd = Command::new("etcd").arg("--data-dir").arg(folder).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(etcd.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("serving insecure client requests")));
    let mut connection = BufReader::new(TcpStream::connect("127.0.0.1:2379").unwrap());
    let rate = rate(|step| {
        let body = format!(r#"{{"key": "{step:08}", "value": "dmFsdWU="}}"#);
        let head =
            format!("POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: {}\r\n\r\n", body.len());
        connection.get_mut().write_all((head + &body).as_bytes()).unwrap();
        let mut answer = Vec::new();
        (0..2).for_each(|_| drop(connection.read_until(b'}', &mut answer)));
        assert!(answer.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&answer));
    });
    etcd.kill().and_then(|()| etcd.wait()).unwrap();
    rate
}

/// Threads that compute a little between turns at one lock.
fn locks(threads: usize) -> f64 {
    let total = &Mutex::new(0u64);
    let step = |step| {
        let sum = (0..std::hint::black_box(2000)).fold(step, |sum, term| std::hint::black_box(sum + term));
        *total.lock().unwrap() ^= sum;
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(move || rate(step))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}
