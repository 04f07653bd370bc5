package server

import (
	"bufio"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/cork"
)

// A socket is an accepted WebSocket. Its reads and writes take a background
// context, and fail once it is aborted.
type socket struct {
	*websocket.Conn
	conn *cork.Conn
	stop func() bool
}

// accept answers a WebSocket handshake, or returns nil having refused it. The
// socket is aborted when p's life ends.
func (p *peer) accept(w http.ResponseWriter, r *http.Request, subprotocols ...string) *socket {
	hijacker := &corkingHijacker{ResponseWriter: w}
	ws, err := websocket.Accept(hijacker, r, &websocket.AcceptOptions{
		Subprotocols:       subprotocols,
		InsecureSkipVerify: true, // screen has checked the origin
	})
	if err != nil {
		return nil
	}
	ws.SetReadLimit(int64(p.server.limits.MaxBytesBeforeAuth))
	s := &socket{Conn: ws, conn: hijacker.conn}
	s.stop = context.AfterFunc(p.life, s.abort)
	return s
}

func (s *socket) cork()         { s.conn.Cork() }
func (s *socket) uncork() error { return s.conn.Uncork() }

// abort drops the connection without waiting for the client, not even to take
// a TLS alert.
func (s *socket) abort() {
	conn := s.conn.Conn
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	_ = conn.Close()
}

func (s *socket) release() {
	s.stop()
	s.abort()
	_ = s.CloseNow()
}

// A corkingHijacker puts a cork.Conn beneath the WebSocket.
type corkingHijacker struct {
	http.ResponseWriter
	conn *cork.Conn
}

func (h *corkingHijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	_ = conn.SetDeadline(time.Time{}) // an embedding server's timeouts are for requests
	h.conn = &cork.Conn{Conn: conn}
	if err := buffers.Flush(); err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	buffers.Writer.Reset(h.conn)
	return h.conn, buffers, nil
}
