package server

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

func (s *Server) openPolling(w http.ResponseWriter, r *http.Request) {
	p := s.newPeer(w, r)
	if p == nil {
		return
	}
	c := newClient(p, []string{"websocket"})
	s.mu.Lock()
	s.polling[c.sid] = c
	s.mu.Unlock()
	c.transports.Add(1)
	defer c.transports.Done()
	c.start()
	c.poll(w, r)
}

// serveSession serves a request of a client that began by polling.
func (s *Server) serveSession(w http.ResponseWriter, r *http.Request, transport, sid string) {
	s.mu.Lock()
	c := s.polling[sid]
	if c != nil {
		c.transports.Add(1)
		defer c.transports.Done()
	}
	s.mu.Unlock()
	switch {
	case c == nil:
		refuseRequest(w, codeUnknownSession, "Session ID unknown")
	case transport == "websocket":
		c.upgrade(w, r)
	case c.upgraded.Load() || r.Method != http.MethodGet && r.Method != http.MethodPost:
		refuseRequest(w, codeBadRequest, "Bad request")
	case r.Method == http.MethodGet:
		c.poll(w, r)
	default:
		c.post(w, r)
	}
}

// stopPolling refuses the session's further requests.
func (c *client) stopPolling() {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	delete(c.server.polling, c.sid)
}

// interruptible lets w's reads and writes take as long as the client lives.
// After the returned function, the rest of the request has the ping timeout.
func (c *client) interruptible(w http.ResponseWriter) func() {
	controller := http.NewResponseController(w)
	setDeadline := func(at time.Time) {
		_ = controller.SetReadDeadline(at) // not every ResponseWriter can
		_ = controller.SetWriteDeadline(at)
	}
	setDeadline(time.Time{})
	interrupted := make(chan struct{})
	stop := context.AfterFunc(c.life, func() {
		defer close(interrupted)
		setDeadline(time.Now())
	})
	return func() {
		if stop() {
			setDeadline(time.Now().Add(c.server.cfg.PingTimeout))
		} else {
			<-interrupted
		}
	}
}

var (
	errOverlap  = errors.New("the client's polling requests overlap")
	errPollLost = errors.New("a polling request was cut off")
)

// poll answers a GET with the next packets, once there are some.
func (c *client) poll(w http.ResponseWriter, r *http.Request) {
	if !c.polled.TryLock() {
		c.fail(reasonMalformed, errOverlap)
		refuseRequest(w, codeBadRequest, errOverlap.Error())
		return
	}
	payload, last := c.nextPayload(r.Context())
	c.polled.Unlock() // before the client can see the answer and poll again
	if payload == nil {
		c.end(errPollLost)
		c.abort()
		refuseRequest(w, codeUnknownSession, "Session ID unknown")
		return
	}
	done := c.interruptible(w)
	err := writeText(w, payload)
	if done(); err != nil || last {
		c.end(errPollLost)
		c.abort()
	}
}

// nextPayload returns nil if the request or the client ends first.
func (c *client) nextPayload(ctx context.Context) (payload []byte, last bool) {
	if !c.collecting.TryLock() { // the WebSocket has taken over
		return []byte{sio.Noop}, false
	}
	defer c.collecting.Unlock()
	b := c.collect()
	for ; b == nil; b = c.collect() {
		if c.probed.Load() {
			return []byte{sio.Noop}, false
		}
		select {
		case <-c.out.wake:
		case <-ctx.Done():
			return nil, false
		case <-c.life.Done():
			return nil, false
		}
	}
	defer b.recycle()
	// socket.io-client acts on a close before the packets that come with it, so it
	// would miss being told not to reconnect. The close waits for the next poll.
	if b.last && len(b.ends) > 1 {
		b.ends, b.last = b.ends[:len(b.ends)-1], false
		c.sendClose()
	}
	payload = make([]byte, 0, len(b.data)+len(b.ends))
	for frame, binary := range b.frames() {
		if len(payload) > 0 {
			payload = append(payload, sio.Separator)
		}
		if binary {
			payload = base64.StdEncoding.AppendEncode(append(payload, 'b'), frame)
		} else {
			payload = append(payload, frame...)
		}
	}
	return payload, b.last
}

func writeText(w http.ResponseWriter, text []byte) error {
	w.Header().Set("Content-Type", "text/plain; charset=UTF-8")
	w.Header().Set("Content-Length", strconv.Itoa(len(text)))
	if _, err := w.Write(text); err != nil {
		return err
	}
	if err := http.NewResponseController(w).Flush(); !errors.Is(err, http.ErrNotSupported) {
		return err
	}
	return nil
}

// discardRest reads a little more of a request that is to be refused, since
// unread bytes would turn the answer into a reset.
func discardRest(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(farewellTimeout))
	_, _ = io.CopyN(io.Discard, r.Body, 256<<10)
}

// post takes the packets of a POST.
func (c *client) post(w http.ResponseWriter, r *http.Request) {
	if !c.posting.TryLock() {
		c.fail(reasonMalformed, errOverlap)
		refuseRequest(w, codeBadRequest, errOverlap.Error())
		return
	}
	done := c.interruptible(w)
	payload, err := c.receive(nil, r.Body, base64.StdEncoding.EncodedLen(c.server.maxFrameSize()))
	if errors.Is(err, errTooBig) {
		discardRest(w, r)
	}
	if done(); err == nil {
		c.handlePayload(payload)
	}
	c.posting.Unlock()
	switch {
	case errors.Is(err, errTooBig):
		c.fail(reasonSize, err)
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
	case err != nil:
		c.end(errPollLost)
		refuseRequest(w, codeBadRequest, errPollLost.Error())
	default:
		_, _ = io.WriteString(w, "ok") // not flushed here, where a client that does not read would hold up its own end
	}
}

func (c *client) handlePayload(payload []byte) {
	for packet := range bytes.SplitSeq(payload, []byte{sio.Separator}) {
		encoded, binary := bytes.CutPrefix(packet, []byte{'b'})
		if binary {
			var err error
			if packet, err = base64.StdEncoding.AppendDecode(nil, encoded); err != nil {
				c.fail(reasonMalformed, sio.ErrMalformed)
				return
			}
		}
		c.handleFrame(packet, binary)
	}
}
