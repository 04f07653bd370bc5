package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/coder/websocket"
)

// dialSocketIO connects as a tyo-mq client does, sends the given events and
// waits until the server has handled them. Later events go to onEvent.
func dialSocketIO(ctx context.Context, c *client, url string, onEvent func(args []byte), events ...string) (*websocket.Conn, error) {
	ws, _, err := websocket.Dial(ctx, strings.Replace(url, "realm://", "ws://", 1)+"/socket.io/?EIO=4&transport=websocket", nil)
	if err != nil {
		return nil, err
	}
	c.onClose(ws.CloseNow)
	send := func(frame string) error { return ws.Write(context.Background(), websocket.MessageText, []byte(frame)) }
	ready := make(chan error, 2)
	go func() {
		for {
			_, frame, err := ws.Read(context.Background())
			switch {
			case err != nil:
			case bytes.HasPrefix(frame, []byte("42")):
				onEvent(frame[2:])
			case bytes.HasPrefix(frame, []byte("0")):
				err = send("40")
			case bytes.HasPrefix(frame, []byte("40")):
				for _, event := range events {
					err = errors.Join(err, send("42"+event))
				}
				err = errors.Join(err, send(`421["PING",{}]`))
			case bytes.HasPrefix(frame, []byte("431")):
				ready <- nil
			case bytes.Equal(frame, []byte("2")):
				err = send("3")
			}
			if err != nil {
				ready <- err
				return
			}
		}
	}()
	return ws, <-ready
}

// socketIO is a plain tyo-mq producer and consumer, with a JSON event for each message.
func socketIO(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
	_, err := dialSocketIO(ctx, c, url, func(args []byte) {
		var name string
		var envelope struct{ Message reading }
		if json.Unmarshal(args, &[]any{&name, &envelope}) == nil && strings.HasPrefix(name, "CONSUME-") {
			handled(envelope.Message.ticket)
		}
	}, `["CONSUMER",{"name":"reader"}]`, `["SUBSCRIBE",{"event":"reading","producer":"writer","consumer":"reader","consumer_id":"reader"}]`)
	if err != nil {
		return err
	}
	ws, err := dialSocketIO(ctx, c, url, func([]byte) {}, `["PRODUCER",{"name":"writer"}]`)
	c.newPublisher = func() publishFunc {
		r := newReading(l)
		return oneByOne(func(ctx context.Context, k ticket) error {
			r.ticket = k
			message, err := json.Marshal(r)
			if err != nil {
				return err
			}
			frame := append([]byte(`42["PRODUCE",{"event":"reading","from":"writer","message":`), message...)
			return ws.Write(ctx, websocket.MessageText, append(frame, "}]"...))
		})
	}
	return err
}
