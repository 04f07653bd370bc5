package faultnet

import (
	"errors"
	"io"
	"net"
	"sync"
)

// link is one client's connection and its twin to the target.
type link struct {
	client, server *net.TCPConn
	halfOpen       bool // guarded by Proxy.mu
}

// serve forwards both directions until both have ended.
func (p *Proxy) serve(l *link) {
	var pumps sync.WaitGroup
	pumps.Go(func() { p.pump(l, ToServer, l.client, l.server) })
	p.pump(l, ToClient, l.server, l.client)
	pumps.Wait()

	_ = l.client.Close()
	_ = l.server.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.links, l)
}

// pump forwards one direction until its source ends.
func (p *Proxy) pump(l *link, d Direction, from, to *net.TCPConn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		allowed, blown, connected := p.pass(l, d, n)
		if allowed > 0 {
			// The opposite pump reads from this socket, and so reports its failure.
			_, _ = to.Write(buf[:allowed])
		}
		if blown != nil {
			p.Cut()
			close(blown)
			return
		}
		switch {
		case err == nil:
			continue
		case !connected:
		case errors.Is(err, io.EOF):
			_ = to.CloseWrite()
		default:
			p.mu.Lock()
			p.dropLocked(l)
			p.mu.Unlock()
		}
		return
	}
}

// pass waits while d is frozen, then says how many of n bytes may cross, which
// fuse that blows if any, and whether l's two sides are still connected.
func (p *Proxy) pass(l *link, d Direction, n int) (allowed int, blown chan struct{}, connected bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		if _, open := p.links[l]; !open || l.halfOpen {
			return 0, nil, false
		}
		if !p.frozen[d] {
			break
		}
		p.changed.Wait()
	}
	f := p.fuses[d]
	if f == nil {
		return n, nil, true
	}
	if n > f.left {
		p.fuses[d] = nil
		return f.left, f.blown, true
	}
	f.left -= n
	return n, nil, true
}

// reset closes conn, which may be nil, as a crash would: with RST.
func reset(conn *net.TCPConn) {
	if conn != nil {
		_ = conn.SetLinger(0)
		_ = conn.Close()
	}
}
