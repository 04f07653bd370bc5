package amqp

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	readBufferSize = 64 << 10
	// writeBacklog is how many unwritten bytes make publishers wait.
	writeBacklog = 1 << 20
	yieldEvery   = 16
)

// A wire is the byte stream under the library.
//
// The library flushes each publish and acknowledgement, under locks that no
// context can break. So Write only appends, and one goroutine writes whatever
// has gathered; publishers keep that bounded by waiting for room.
//
// A wire has no SetReadDeadline, which the library would call for each frame.
// It watches for silence itself, once for each read.
type wire struct {
	tcp     net.Conn
	stream  net.Conn // tcp, or TLS over it
	reader  *bufio.Reader
	silence atomic.Int64 // a Duration; zero is no limit

	gathers bool // false makes Write block, for callers that wait for no room
	wake    signal
	dropped chan struct{}
	writer  sync.WaitGroup

	mu      sync.Mutex
	backlog []byte
	shared  bool          // the backlog is of more than one Write
	drained chan struct{} // not nil while the backlog is full
	err     error
}

func newWire(tcp net.Conn, secure *tls.Config, gathers bool) *wire {
	w := &wire{tcp: tcp, stream: tcp, gathers: gathers, wake: newSignal(), dropped: make(chan struct{})}
	if secure != nil {
		w.stream = tls.Client(tcp, secure)
	}
	w.reader = bufio.NewReaderSize(w.stream, readBufferSize)
	if gathers {
		w.writer.Go(w.writeBacklog)
	}
	return w
}

// expectHeartbeats makes reads fail after two silent intervals.
func (w *wire) expectHeartbeats(interval time.Duration) {
	w.silence.Store(int64(2 * interval))
	w.extendDeadline()
}

func (w *wire) extendDeadline() {
	if silence := time.Duration(w.silence.Load()); silence > 0 {
		_ = w.tcp.SetReadDeadline(time.Now().Add(silence)) // fails only when closed, as the read then does
	}
}

func (w *wire) Read(p []byte) (int, error) {
	if w.reader.Buffered() == 0 {
		w.extendDeadline()
	}
	n, err := w.reader.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("no heartbeat from the broker for %v", time.Duration(w.silence.Load()))
	}
	if err != nil {
		w.fail(err)
		return n, w.failure()
	}
	return n, nil
}

// Write leaves it to Read to report a failure, so that the library shuts down
// on its reading goroutine alone.
func (w *wire) Write(p []byte) (int, error) {
	if !w.gathers {
		if _, err := w.stream.Write(p); err != nil {
			w.fail(err)
		}
		return len(p), nil
	}
	w.mu.Lock()
	first := len(w.backlog) == 0
	if w.shared = !first; w.err == nil {
		w.backlog = append(w.backlog, p...)
		if len(w.backlog) >= writeBacklog && w.drained == nil {
			w.drained = make(chan struct{})
		}
	}
	w.mu.Unlock()
	if first {
		w.wake.raise()
	}
	return len(p), nil
}

// full returns nil if there is room to write, or else a channel that is closed
// when there is.
func (w *wire) full() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.drained
}

func (w *wire) writeBacklog() {
	var batch []byte
	for lone := 0; ; lone++ { // writes in a row that were not shared
		select {
		case <-w.wake:
		case <-w.dropped:
			return
		}
		// Yielding lets goroutines that are ready to run share this write. It wakes
		// a thread, so a lone caller pays for it only now and then.
		if lone < yieldEvery || lone%yieldEvery == 0 {
			runtime.Gosched()
		}
		w.mu.Lock()
		if w.shared {
			lone, w.shared = 0, false
		}
		batch, w.backlog = w.backlog, batch[:0]
		if w.drained != nil {
			close(w.drained)
			w.drained = nil
		}
		w.mu.Unlock()
		if _, err := w.stream.Write(batch); err != nil {
			w.fail(err)
			return
		}
		if cap(batch) > 2*writeBacklog {
			batch = nil
		}
	}
}

func (w *wire) fail(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil {
		w.err, w.backlog = err, nil
		close(w.dropped)
		_ = w.tcp.Close() // not stream: a TLS goodbye could block
	}
}

// failure is what ended the wire, or nil.
func (w *wire) failure() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.err
}

func (w *wire) drop() { w.fail(net.ErrClosed) }

func (w *wire) Close() error {
	w.drop()
	return nil
}
