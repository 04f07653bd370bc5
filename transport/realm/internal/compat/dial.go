package compat

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// handshakeLimit bounds the server's frames until it has admitted the socket.
const handshakeLimit = 8 << 10

// dial opens a socket and logs in. The socket ends with the link.
func (l *link) dial(ctx context.Context, handle handler) (*socket, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()
	token, err := l.endpoint.Token(ctx)
	if err != nil {
		return nil, err
	}
	ws, err := l.endpoint.Dial(ctx)
	if err != nil {
		return nil, err
	}
	s := &socket{link: l, ws: ws, handle: handle, wake: make(chan struct{}, 1), done: make(chan struct{})}
	ws.SetReadLimit(handshakeLimit)
	if err = s.join(ctx); err == nil {
		err = s.logIn(ctx, token)
	}
	if err != nil {
		_ = ws.CloseNow()
		return nil, err
	}
	ws.SetReadLimit(maxMessageSize)
	s.life, s.end = context.WithCancelCause(l.life)
	if !l.spawn(s.run) {
		_ = ws.CloseNow()
		return nil, driver.ErrLinkDown
	}
	return s, nil
}

// join does the Engine.IO and Socket.IO handshakes.
func (s *socket) join(ctx context.Context) error {
	_, frame, err := s.ws.Read(ctx)
	if err != nil {
		return fmt.Errorf("wait for the server's handshake: %w", err)
	}
	var open sio.Handshake
	if len(frame) == 0 || frame[0] != sio.Open || json.Unmarshal(frame[1:], &open) != nil || open.PingInterval <= 0 || open.PingTimeout <= 0 {
		return fmt.Errorf("%w: the server does not speak Socket.IO; check that the host and port are a tyo-mq server's", messaging.ErrInvalid)
	}
	s.maxPayload = cmp.Or(open.MaxPayload, maxMessageSize)
	s.pingInterval = time.Duration(min(open.PingInterval, time.Hour.Milliseconds())) * time.Millisecond
	s.pingTimeout = time.Duration(min(open.PingTimeout, time.Hour.Milliseconds())) * time.Millisecond

	if err := s.write(ctx, []byte{sio.Message, byte(sio.Connect)}); err != nil {
		return err
	}
	p, err := s.nextPacket(ctx)
	if err != nil {
		return fmt.Errorf("wait for the server's handshake: %w", err)
	}
	var joined struct{ SID string }
	if p.Type != sio.Connect || json.Unmarshal(p.Data, &joined) != nil || joined.SID == "" {
		return fmt.Errorf("%w: the server's handshake has no socket id", sio.ErrMalformed)
	}
	s.id = joined.SID
	return nil
}

// logIn authenticates, with or without credentials: the answer is the only
// way to learn which realm the socket is in.
func (s *socket) logIn(ctx context.Context, token string) error {
	e := s.link.endpoint
	type login struct {
		Token string `json:"token,omitempty"`
		Realm string `json:"realm,omitempty"`
		Role  string `json:"role,omitempty"`
		Key   string `json:"key,omitempty"`
	}
	request := login{Token: token, Realm: e.Realm, Role: e.Role, Key: e.Key}
	if token == "" {
		request.Realm = cmp.Or(e.Realm, "default")
	}
	s.secrets = []string{token, e.Key}
	if err := s.write(ctx, event("AUTHENTICATION", request)); err != nil {
		return err
	}
	for {
		p, err := s.nextPacket(ctx)
		if err != nil {
			return fmt.Errorf("wait for the server to admit the connection: %w", err)
		}
		name, arg, err := p.Event(maxReadDepth)
		if err != nil {
			return err
		}
		if err := s.refusalIn(name, arg); err != nil {
			return err
		}
		if name != "AUTH_OK" {
			continue
		}
		if realm := textOf(arg, "realm"); e.Realm != "" && realm != e.Realm {
			return fmt.Errorf("%w: the URL names realm %q, but the server put the connection in %q; its authentication is off, or the token is another realm's",
				messaging.ErrUnauthorized, e.Realm, realm)
		}
		return nil
	}
}

var errSentAway = errors.New("the server closed the socket")

// nextPacket reads up to the next Socket.IO packet, answering pings.
func (s *socket) nextPacket(ctx context.Context) (sio.Packet, error) {
	for {
		frame, err := s.read(ctx)
		if err != nil {
			return sio.Packet{}, err
		}
		switch {
		case len(frame) == 0, frame[0] == sio.Noop:
		case frame[0] == sio.Close:
			return sio.Packet{}, errSentAway
		case frame[0] == sio.Ping:
			s.pong()
		default:
			p, err := sio.Parse(frame)
			if err == nil && (p.Type == sio.Disconnect || p.Type == sio.ConnectError) {
				err = errSentAway
			}
			return p, err
		}
	}
}

// event is the frame of an event whose argument is plain data.
func event(name string, arg any) []byte {
	data, _ := json.Marshal(arg) // strings, integers and booleans always encode
	return sio.AppendEvent(nil, sio.NoAck, name, data)
}

// memberOf returns a checked object's member, or nil.
func memberOf(object []byte, name string) []byte {
	for key, value := range sio.Members(object) {
		if string(key) == name {
			return value
		}
	}
	return nil
}

// textOf returns a checked object's member if it is a string.
func textOf(object []byte, name string) string {
	text, _ := sio.String(memberOf(object, name))
	return text
}
