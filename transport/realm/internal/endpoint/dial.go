package endpoint

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"unicode"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/internal/dial"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/cork"
)

// A Socket is a client's WebSocket.
type Socket struct {
	*websocket.Conn
	tcp *cork.Conn
}

// Dial opens the server's Engine.IO WebSocket, offering the subprotocols. ctx
// bounds the handshake alone. It uses no proxy and follows no redirect, so
// credentials go only to the host in the URL. An error that retrying cannot
// cure wraps a sentinel on which Open gives up.
func (e *Endpoint) Dial(ctx context.Context, subprotocols ...string) (*Socket, error) {
	tcp, err := dial.TCP(ctx, e.Host)
	if err != nil {
		return nil, err
	}
	s := &Socket{tcp: &cork.Conn{Conn: tcp}}
	target := url.URL{Scheme: "ws", Host: e.Host, Path: "/socket.io/", RawQuery: "EIO=4&transport=websocket"}
	if e.tls != nil {
		target.Scheme = "wss"
	}
	client := &http.Client{
		Transport: &http.Transport{
			DialContext:     func(context.Context, string, string) (net.Conn, error) { return s.tcp, nil },
			TLSClientConfig: e.tls,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	var resp *http.Response
	s.Conn, resp, err = websocket.Dial(ctx, target.String(), &websocket.DialOptions{HTTPClient: client, Subprotocols: subprotocols}) //nolint:bodyclose // Dial closes it
	if err != nil {
		_ = tcp.Close()
		return nil, explain(err, resp)
	}
	return s, nil
}

// explain classifies a failed handshake.
func explain(err error, resp *http.Response) error {
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("%w: %w; set Config.TLS to trust the server's certificate", messaging.ErrUnauthorized, cause)
	}
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" && strings.Contains(alert.Error(), "certificate") {
		return fmt.Errorf("%w: %w; give Config.TLS a client certificate that the server trusts", messaging.ErrUnauthorized, alert)
	}
	if errors.Is(err, http.ErrSchemeMismatch) {
		return fmt.Errorf("%w: the server does not use TLS; use realm://", messaging.ErrInvalid)
	}
	if strings.Contains(err.Error(), `malformed HTTP response "AMQP`) { // net/http has no error value for it
		return fmt.Errorf("%w: the server speaks AMQP; use amqp://", messaging.ErrInvalid)
	}
	if resp == nil || resp.StatusCode == http.StatusSwitchingProtocols {
		if cause, ok := errors.AsType[*url.Error](err); ok {
			err = cause.Err
		}
		return fmt.Errorf("WebSocket handshake: %w", err)
	}
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 200))
	answer := fmt.Sprintf("the server answered the WebSocket handshake with HTTP %d %q", resp.StatusCode, strings.TrimFunc(string(body), unicode.IsSpace))
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized, code == http.StatusForbidden:
		return fmt.Errorf("%w: %s", messaging.ErrUnauthorized, answer)
	case code == http.StatusBadRequest && strings.Contains(answer, "HTTPS"):
		return fmt.Errorf("%w: the server uses TLS; use realms://", messaging.ErrInvalid)
	case code == http.StatusRequestTimeout, code == http.StatusTooManyRequests, code >= http.StatusInternalServerError:
		return errors.New(answer)
	}
	return fmt.Errorf("%w: %s; check that the host and port are a realm server's", messaging.ErrInvalid, answer)
}

var errHungUp = fmt.Errorf("the server closed the connection: %w", io.EOF)

// Reader is Conn.Reader with a plain error for a server that has gone.
func (s *Socket) Reader(ctx context.Context) (websocket.MessageType, io.Reader, error) {
	typ, r, err := s.Conn.Reader(ctx)
	if errors.Is(err, io.EOF) {
		err = errHungUp
	}
	return typ, r, err
}

// Read is Conn.Read by way of Reader.
func (s *Socket) Read(ctx context.Context) (websocket.MessageType, []byte, error) {
	typ, r, err := s.Reader(ctx)
	if err != nil {
		return 0, nil, err
	}
	message, err := io.ReadAll(r)
	return typ, message, err
}

// Write is Conn.Write in few system calls: a masked message would otherwise
// leave in pieces of 4 KiB. Calls must not overlap.
func (s *Socket) Write(ctx context.Context, typ websocket.MessageType, p []byte) error {
	if len(p) < 4000 {
		return s.Conn.Write(ctx, typ, p)
	}
	s.tcp.Cork()
	return errors.Join(s.Conn.Write(ctx, typ, p), s.tcp.Uncork())
}

// CloseNow drops the connection without waiting for the peer, not even to
// take a TLS alert.
func (s *Socket) CloseNow() error {
	err := s.tcp.Close()
	_ = s.Conn.CloseNow()
	return err
}
