package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/ext"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// Engine.IO's codes for a request that it cannot serve.
const (
	codeUnknownTransport = 0
	codeUnknownSession   = 1
	codeBadHandshake     = 2
	codeBadRequest       = 3
	codeBadVersion       = 5
)

func refuseRequest(w http.ResponseWriter, code int, message string) {
	writeJSON(w, http.StatusBadRequest, object{"code": code, "message": message})
}

func (s *Server) serveEngineIO(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	transport, sid := query.Get("transport"), query.Get("sid")
	switch {
	case query.Get("EIO") != "4":
		refuseRequest(w, codeBadVersion, "Unsupported protocol version; use Socket.IO 3 or later (EIO=4)")
	case transport != "polling" && transport != "websocket":
		refuseRequest(w, codeUnknownTransport, "Transport unknown")
	case sid != "":
		s.serveSession(w, r, transport, sid)
	case r.Method != http.MethodGet:
		refuseRequest(w, codeBadHandshake, "Bad handshake method")
	case transport == "websocket":
		s.openWebSocket(w, r)
	default:
		s.openPolling(w, r)
	}
}

func (s *Server) openWebSocket(w http.ResponseWriter, r *http.Request) {
	p := s.newPeer(w, r)
	if p == nil {
		return
	}
	ws := p.accept(w, r, ext.Subprotocol)
	switch {
	case ws == nil:
		p.close()
	case ws.Subprotocol() == ext.Subprotocol:
		defer p.close()
		defer ws.release()
		s.serveExtension(p, ws)
	default:
		c := newClient(p, nil)
		c.transports.Add(1)
		defer c.transports.Done()
		defer ws.release()
		c.start()
		c.carry(ws)
	}
}

// upgrade moves a polling client to a WebSocket. If that fails, it keeps polling.
func (c *client) upgrade(w http.ResponseWriter, r *http.Request) {
	if !c.upgrading.TryLock() {
		refuseRequest(w, codeBadRequest, "The session is already upgraded")
		return
	}
	ws := c.accept(w, r)
	if ws == nil {
		c.upgrading.Unlock()
		return
	}
	defer ws.release()
	defer c.upgrading.Unlock() // before the client can see the socket close and try again
	limit := time.AfterFunc(c.server.cfg.PingTimeout, ws.abort)
	defer limit.Stop()
	expect := func(packet string) bool {
		_, got, err := ws.Read(context.Background())
		return err == nil && string(got) == packet
	}
	if !expect("2probe") || ws.Write(context.Background(), websocket.MessageText, []byte("3probe")) != nil {
		return
	}
	c.probed.Store(true)
	c.out.Ready() // the waiting poll must return
	if !expect(string(sio.Upgrade)) || !limit.Stop() {
		c.probed.Store(false)
		return
	}
	c.upgraded.Store(true)
	c.carry(ws)
}

// carry moves the client's packets over ws until either ends.
func (c *client) carry(ws *socket) {
	written := make(chan struct{})
	go func() {
		defer close(written)
		if c.write(ws) == nil {
			_ = ws.Close(closeStatus(context.Cause(c.ctx)))
		}
		ws.abort()
	}()
	switch err := c.read(ws); {
	case errors.Is(err, errTooBig):
		c.fail(reasonSize, err)
		<-written // the error goes out ahead of the close
	case slices.Contains([]websocket.StatusCode{websocket.StatusNormalClosure, websocket.StatusGoingAway, websocket.StatusNoStatusRcvd}, websocket.CloseStatus(err)):
		c.end(errLeft)
	default:
		c.end(err)
	}
	c.abort()
	<-written
}

func closeStatus(cause error) (status websocket.StatusCode, reason string) {
	if errors.Is(cause, errTooBig) {
		return websocket.StatusMessageTooBig, cause.Error()
	}
	return websocket.StatusNormalClosure, ""
}

func (c *client) read(ws *socket) error {
	ws.SetReadLimit(-1) // receive has the limit, which changes with admission
	var buffer []byte
	for {
		kind, frame, err := ws.Reader(context.Background())
		if err != nil {
			return err
		}
		if buffer, err = c.receive(buffer[:0], frame, c.server.maxFrameSize()); err != nil {
			return err
		}
		if c.handleFrame(buffer, kind == websocket.MessageBinary); cap(buffer) > 16<<10 {
			buffer = nil
		}
	}
}

var errTooBig = errors.New("too much data")

// maxFrameSize leaves room for an envelope around the largest message.
func (s *Server) maxFrameSize() int { return s.limits.MaxMessageSize + maxEnvelopeSize }

// receive appends all of r to buffer, and stops as soon as that is too much.
func (c *client) receive(buffer []byte, r io.Reader, limit int) ([]byte, error) {
	setting, guarded := "max_message_size", c.isGuarded()
	if guarded {
		// A pong is always allowed, as an applicant may wait for hours.
		setting, limit = "max_bytes_before_auth", max(1, c.server.limits.MaxBytesBeforeAuth-int(c.unadmittedBytes.Load()))
	}
	for {
		if len(buffer) == cap(buffer) {
			buffer = slices.Grow(buffer, min(max(512, len(buffer)), limit+1-len(buffer)))
		}
		n, err := r.Read(buffer[len(buffer):cap(buffer)])
		buffer = buffer[:len(buffer)+n]
		c.heard.Store(true)
		switch {
		case len(buffer) > limit:
			return nil, fmt.Errorf("%w: see the server's %s", errTooBig, setting)
		case err == io.EOF: // a wrapped EOF is a frame cut short
			if guarded && string(buffer) != string(sio.Pong) {
				c.unadmittedBytes.Add(int64(len(buffer)))
			}
			return buffer, nil
		case err != nil:
			return nil, err
		}
	}
}

// write returns nil once it has sent the client's last packet.
func (c *client) write(ws *socket) error {
	c.collecting.Lock() // a poll may still be returning
	defer c.collecting.Unlock()
	for {
		b := c.collect()
		if b == nil {
			select {
			case <-c.out.wake:
				continue
			case <-c.life.Done():
				return context.Canceled
			}
		}
		last, err := b.last, b.writeTo(ws)
		if b.recycle(); err != nil || last {
			return err
		}
	}
}

func (b *batch) writeTo(ws *socket) error {
	ws.cork()
	for frame, binary := range b.frames() {
		kind := websocket.MessageText
		if binary {
			kind = websocket.MessageBinary
		}
		if err := ws.Write(context.Background(), kind, frame); err != nil {
			return errors.Join(err, ws.uncork())
		}
	}
	return ws.uncork()
}
