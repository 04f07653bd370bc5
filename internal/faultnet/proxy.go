// Package faultnet is a loopback TCP proxy that breaks on command, for tests
// of what a client does when the network fails.
//
// Every method is safe for concurrent use, and a fault is in force when the
// method returns.
package faultnet

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"
)

// Direction is one of the two ways in which bytes cross a link.
type Direction int

// The directions.
const (
	ToServer Direction = iota
	ToClient
)

// Side is one end of a link.
type Side int

// The sides.
const (
	Client Side = iota
	Server
)

// Proxy forwards each connection that it accepts, a link, to one target.
type Proxy struct {
	target   string
	listener *net.TCPListener
	stop     context.CancelFunc
	wg       sync.WaitGroup

	mu       sync.Mutex
	changed  *sync.Cond // a direction thawed, or a link ended
	links    map[*link]struct{}
	accepted int
	down     bool
	closed   bool
	frozen   [2]bool  // by Direction
	fuses    [2]*fuse // by Direction
}

// fuse is a pending CutAfter.
type fuse struct {
	left  int
	blown chan struct{}
}

// New starts a proxy to target, a host:port, on a free loopback port.
func New(target string) (*Proxy, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, fmt.Errorf("faultnet: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	p := &Proxy{target: target, listener: listener, stop: stop, links: map[*link]struct{}{}}
	p.changed = sync.NewCond(&p.mu)
	p.wg.Go(func() { p.accept(ctx) })
	return p, nil
}

// Start is New for a test, whose end closes the proxy.
func Start(tb testing.TB, target string) *Proxy {
	tb.Helper()
	p, err := New(target)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(p.Close)
	return p
}

// Addr is the host:port for clients to dial.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Links is how many links are open, half-open ones included.
func (p *Proxy) Links() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.links)
}

// Accepted is how many times clients have dialled, refusals included.
func (p *Proxy) Accepted() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Cut resets both sides of every open link. New links work.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cutLocked()
}

// Down is Cut, and resets every new link at once until Restore.
func (p *Proxy) Down() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = true
	p.cutLocked()
}

// Freeze holds back the given directions, or both if none is given, on open
// and new links until Restore. Sockets stay open and their buffers fill. A
// close is held back like any byte, and nothing is lost.
func (p *Proxy) Freeze(directions ...Direction) {
	if len(directions) == 0 {
		directions = []Direction{ToServer, ToClient}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, d := range directions {
		p.frozen[d] = true
	}
}

// HalfOpen resets one side of every open link and does not tell the other,
// the survivor, which hears nothing more and whose writes vanish. Such a link
// lasts until the survivor closes it, or until Cut. New links work.
func (p *Proxy) HalfOpen(survivor Side) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		if l.halfOpen {
			continue
		}
		l.halfOpen = true
		if survivor == Client {
			reset(l.server)
		} else {
			reset(l.client)
		}
	}
	p.changed.Broadcast()
}

// CutAfter lets n more bytes pass in direction d, counted over all links, and
// does Cut in place of passing the next. The channel that it returns is closed
// then. It replaces a pending CutAfter for d.
func (p *Proxy) CutAfter(d Direction, n int) <-chan struct{} {
	f := &fuse{left: max(n, 0), blown: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fuses[d] = f
	return f.blown
}

// Up ends Down, and keeps any pending CutAfter.
func (p *Proxy) Up() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = false
}

// Restore ends Down and Freeze, and withdraws any pending CutAfter.
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down, p.frozen, p.fuses = false, [2]bool{}, [2]*fuse{}
	p.changed.Broadcast()
}

// Close cuts every link, stops listening and waits for the proxy's
// goroutines. It may be repeated.
func (p *Proxy) Close() {
	p.mu.Lock()
	p.closed = true
	p.cutLocked()
	p.mu.Unlock()
	p.stop()
	_ = p.listener.Close()
	p.wg.Wait()
}

func (p *Proxy) cutLocked() {
	for l := range p.links {
		p.dropLocked(l)
	}
}

func (p *Proxy) dropLocked(l *link) {
	delete(p.links, l)
	reset(l.client)
	reset(l.server)
	p.changed.Broadcast()
}

func (p *Proxy) accept(ctx context.Context) {
	for {
		client, err := p.listener.AcceptTCP()
		if err != nil {
			return
		}
		// Dialling here keeps a link whole from the moment that it is listed.
		var dialer net.Dialer
		var server *net.TCPConn
		if p.admit() {
			if conn, err := dialer.DialContext(ctx, "tcp", p.target); err == nil {
				server, _ = conn.(*net.TCPConn)
			}
		}
		p.open(&link{client: client, server: server})
	}
}

func (p *Proxy) admit() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.accepted++
	return !p.down
}

func (p *Proxy) open(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.server == nil || p.down || p.closed {
		p.dropLocked(l)
		return
	}
	p.links[l] = struct{}{}
	p.wg.Go(func() { p.serve(l) })
}
