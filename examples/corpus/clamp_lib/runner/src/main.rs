//! `runner lib -c VECTOR.json` prints what the library makes of the vector's `arguments`.

use std::error::Error;
use std::{env, fs};

#[link(name = "clamp")]
unsafe extern "C" {
    safe fn clamp(value: i32, low: i32, high: i32) -> i32;
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(3).ok_or("usage: runner lib -c VECTOR.json")?;
    // A real runner would use a JSON library. This one builds without a network.
    let vector = fs::read_to_string(path)?;
    let list = vector.split(['[', ']']).nth(1).ok_or("the vector has no list of arguments")?;
    let numbers = list.split(',').map(|number| number.trim().parse()).collect::<Result<Vec<_>, _>>()?;
    let [value, low, high] = numbers[..] else { return Err("clamp takes three arguments".into()) };
    println!("{}", clamp(value, low, high));
    Ok(())
}
