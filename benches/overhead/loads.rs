//! The programs that are measured. Each runs for a fixed time and returns its operations a second.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

const SPAN: Duration = Duration::from_secs(1);
const FILE_SIZE: u64 = 64 << 20;

pub fn run(name: &str) -> f64 {
    match name {
        "4 KiB write" => blocks(4 << 10, |file, block, at| file.write_all_at(block, at).unwrap()),
        "4 KiB write + fsync" => blocks(4 << 10, |file, block, at| {
            file.write_all_at(block, at).and_then(|()| file.sync_all()).unwrap();
        }),
        "4 KiB read" => blocks(4 << 10, |file, block, at| file.read_exact_at(block, at).unwrap()),
        "1 MiB write" => blocks(1 << 20, |file, block, at| file.write_all_at(block, at).unwrap()),
        "create, stat, unlink" => rate(|step| {
            let name = format!("file{step}");
            File::create(&name)
                .and_then(|_| fs::metadata(&name))
                .and_then(|_| fs::remove_file(&name))
                .unwrap();
        }),
        "TCP round trip" => tcp_round_trips(),
        "TCP round trip, 8 clients" => {
            let clients: Vec<_> = (0..8).map(|_| thread::spawn(tcp_round_trips)).collect();
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        }
        "TCP stream, 128 KiB write" => tcp_stream(),
        "UDP round trip" => udp_round_trips(),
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

/// Works through a file in the current directory, again and again.
fn blocks(size: usize, mut operation: impl FnMut(&File, &mut [u8], u64)) -> f64 {
    fs::write("data", vec![1; FILE_SIZE as usize]).unwrap();
    let (file, mut block) = (File::options().read(true).write(true).open("data").unwrap(), vec![2; size]);
    rate(|step| operation(&file, &mut block, step * size as u64 % FILE_SIZE))
}

fn connection(serve: fn(TcpStream)) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    thread::spawn(move || serve(listener.accept().unwrap().0));
    client
}

fn tcp_round_trips() -> f64 {
    let mut client = connection(|mut server| {
        let mut message = [0; 64];
        while server.read_exact(&mut message).and_then(|()| server.write_all(&message)).is_ok() {}
    });
    let mut message = [0; 64];
    rate(|_| client.write_all(&message).and_then(|()| client.read_exact(&mut message)).unwrap())
}

fn tcp_stream() -> f64 {
    let mut client = connection(|mut server| {
        let mut buffer = vec![0; 128 << 10];
        while server.read(&mut buffer).is_ok_and(|length| length > 0) {}
    });
    let block = vec![0; 128 << 10];
    rate(|_| client.write_all(&block).unwrap())
}

fn udp_round_trips() -> f64 {
    let [client, server] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    client.connect(server.local_addr().unwrap()).unwrap();
    client.set_read_timeout(Some(SPAN)).unwrap();
    let mut message = [0; 64];
    thread::spawn(move || {
        while let Ok((_, sender)) = server.recv_from(&mut message) {
            server.send_to(&message, sender).unwrap();
        }
    });
    rate(|_| client.send(&message).and_then(|_| client.recv(&mut message)).map(drop).unwrap())
}

/// Threads that compute a little between turns at one lock.
fn locks(threads: usize) -> f64 {
    let total = &Mutex::new(0u64);
    let step = |step| {
        let sum = (0..2000).fold(step, |sum, term| std::hint::black_box(sum + term));
        *total.lock().unwrap() ^= sum;
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(move || rate(step))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}
