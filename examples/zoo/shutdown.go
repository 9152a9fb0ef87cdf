// Double close: Close tests whether the channel is closed and then closes it, so two callers can both
// close it, which panics.
package main

import (
	"log"
	"sync"
)

var fixed string // Set by the linker in the fixed twin.

type conn struct {
	done chan struct{}
	once sync.Once
}

func (c *conn) closed() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *conn) Close() {
	if fixed != "" {
		c.once.Do(func() { close(c.done) })
	} else if !c.closed() {
		close(c.done)
	}
}

func main() {
	c := &conn{done: make(chan struct{})}
	var loops sync.WaitGroup
	loops.Add(2)
	untilEOF := func() {
		defer loops.Done()
		c.Close()
	}
	go untilEOF() // The read loop.
	go untilEOF() // The write loop.
	loops.Wait()
	if !c.closed() {
		log.Fatal("the connection is still open")
	}
}
