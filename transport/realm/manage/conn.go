package manage

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const (
	managementEvent = "AUTH_MANAGEMENT_COMMAND"
	defaultTimeout  = 30 * time.Second
	maxReplySize    = 64 << 20
	maxDepth        = 1024
)

type object = map[string]any

// command signs body, sends it, and decodes the answer into reply unless that is nil.
func (c *Client) command(ctx context.Context, event string, body, reply any) error {
	if c.secret == "" {
		return fmt.Errorf("%w: it must be signed; give an admin token or the realm's manager key", messaging.ErrUnauthorized)
	}
	signed := sio.Signed{Proof: sio.Proof{Timestamp: time.Now().UnixMilli(), Nonce: rand.Text()}}
	var err error
	if signed.Body, err = json.Marshal(body); err != nil {
		return err
	}
	signed.Proof.Signature = sio.Signature(c.secret, signed.SignedText(event))
	conn, err := c.call(ctx, event, signed, reply)
	if err == nil {
		conn.close()
	}
	return err
}

// call connects, sends one event and reads its answer. On success the
// connection is still open.
func (c *Client) call(ctx context.Context, event string, arg, reply any) (*conn, error) {
	data, err := json.Marshal(arg)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", messaging.ErrInvalid, err)
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
		defer cancel()
	}
	ws, err := c.endpoint.Dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("connect to %v: %w", c.endpoint, err)
	}
	ws.SetReadLimit(maxReplySize)
	conn := &conn{ws}
	if err := conn.exchange(ctx, sio.AppendEvent(nil, 0, event, data), reply); err != nil {
		conn.close()
		return nil, err
	}
	return conn, nil
}

type conn struct{ ws *endpoint.Socket }

func (c *conn) close() { _ = c.ws.CloseNow() }

func (c *conn) exchange(ctx context.Context, frame []byte, reply any) error {
	if _, err := c.next(ctx, sio.Connect); err != nil {
		return err
	}
	if err := c.ws.Write(ctx, websocket.MessageText, frame); err != nil {
		return err
	}
	p, err := c.next(ctx, sio.Ack)
	if err != nil {
		return err
	}
	var outcome struct {
		OK      bool
		Code    int
		Message string
	}
	data, err := p.Reply(maxDepth)
	if err == nil {
		err = json.Unmarshal(data, &outcome)
	}
	switch {
	case err != nil:
		return fmt.Errorf("read the server's answer: %w", err)
	case !outcome.OK && sentinels[outcome.Code] != nil:
		return fmt.Errorf("%w: the server says %q", sentinels[outcome.Code], outcome.Message)
	case !outcome.OK:
		return fmt.Errorf("the server says %q", outcome.Message)
	case reply == nil:
		return nil
	}
	return json.Unmarshal(data, reply)
}

var sentinels = map[int]error{
	http.StatusBadRequest: messaging.ErrInvalid, http.StatusConflict: messaging.ErrInvalid,
	http.StatusUnauthorized: messaging.ErrUnauthorized, http.StatusForbidden: messaging.ErrUnauthorized,
	http.StatusNotFound: messaging.ErrNotFound,
}

var errHungUp = errors.New("the server closed the connection")

// next returns the next packet of a type, answering Engine.IO meanwhile.
func (c *conn) next(ctx context.Context, want sio.Type) (sio.Packet, error) {
	for {
		_, frame, err := c.ws.Read(ctx)
		switch {
		case ctx.Err() != nil:
			err = ctx.Err()
		case err != nil || len(frame) == 0:
		case frame[0] == sio.Open:
			err = c.ws.Write(ctx, websocket.MessageText, []byte{sio.Message, byte(sio.Connect)})
		case frame[0] == sio.Ping:
			err = c.ws.Write(ctx, websocket.MessageText, []byte{sio.Pong})
		case frame[0] == sio.Close:
			err = errHungUp
		case frame[0] == sio.Message:
			var p sio.Packet
			if p, err = sio.Parse(frame); err == nil && p.Type == want {
				return p, nil
			} else if p.Type == sio.ConnectError || p.Type == sio.Disconnect {
				err = errHungUp
			}
		}
		if err != nil {
			return sio.Packet{}, err
		}
	}
}
