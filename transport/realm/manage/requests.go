package manage

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A Request is a client's wish for access. All but its ID, Status and time is
// the asker's own word.
type Request struct {
	Holder
	ID        string          `json:"request_id"`
	Status    string          `json:"status"` // pending, approved or rejected
	Realm     string          `json:"realm"`
	TokenHash string          `json:"client_token_hash"`
	Challenge json.RawMessage `json:"challenge_response"`
	CreatedAt time.Time       `json:"created_at"`
}

// Pending lists the requests that await a decision, oldest first.
func (c *Client) Pending(ctx context.Context) ([]Request, error) {
	var reply struct{ Requests []Request }
	if err := c.command(ctx, managementEvent, object{"command": "list_requests", "realm": c.endpoint.Realm}, &reply); err != nil {
		return nil, fmt.Errorf("list requests: %w", err)
	}
	return reply.Requests, nil
}

// Approve accepts a request's token, in the role that it asked for unless role
// says another.
func (c *Client) Approve(ctx context.Context, id, role string) (Request, error) {
	body := object{"request_id": id, "approved": true}
	if role != "" {
		body["role"] = role
	}
	return c.decide(ctx, body)
}

// Reject turns a request down. The asker hears the reason.
func (c *Client) Reject(ctx context.Context, id, reason string) (Request, error) {
	return c.decide(ctx, object{"request_id": id, "approved": false, "reason": reason})
}

func (c *Client) decide(ctx context.Context, body object) (Request, error) {
	var reply struct{ Request Request }
	if err := c.command(ctx, "AUTHORIZATION_DECIDE", body, &reply); err != nil {
		return Request{}, fmt.Errorf("decide request %q: %w", body["request_id"], err)
	}
	return reply.Request, nil
}

// A Ticket is a request that has been filed. It stays pending after Close.
type Ticket struct {
	ID string
	// Token is the new secret that works once the request is approved.
	Token string

	conn *conn
}

// Ask files a request for access to the realm; h needs a ClientID. challenge,
// if not nil, is shown to the manager as JSON. The caller must close the Ticket.
func (c *Client) Ask(ctx context.Context, h Holder, challenge any) (*Ticket, error) {
	t := &Ticket{Token: newToken()}
	asked := struct {
		Holder
		Realm     string `json:"realm"`
		Token     string `json:"client_token"`
		Challenge any    `json:"challenge_response"`
	}{h, c.Realm(), t.Token, challenge}
	var reply Request
	var err error
	if t.conn, err = c.call(ctx, "AUTHORIZATION_REQUEST", asked, &reply); err != nil {
		return nil, fmt.Errorf("ask for access: %w", err)
	}
	t.ID = reply.ID
	return t, nil
}

// Wait returns the role that was approved. A rejection is a
// messaging.ErrUnauthorized with its reason. Call it once, soon after Ask: the
// server drops a connection that nobody reads.
func (t *Ticket) Wait(ctx context.Context) (role string, err error) {
	for {
		p, err := t.conn.next(ctx, sio.Event)
		if err != nil {
			return "", fmt.Errorf("wait for the decision: %w", err)
		}
		name, arg, err := p.Event(maxDepth)
		var decision struct{ Role, Reason string }
		switch {
		case err != nil || json.Unmarshal(arg, &decision) != nil:
		case name == "AUTHORIZATION_APPROVED":
			return decision.Role, nil
		case name == "AUTHORIZATION_REJECTED":
			return "", fmt.Errorf("%w: the request was rejected: %q", messaging.ErrUnauthorized, decision.Reason)
		}
	}
}

// Close drops the ticket's connection.
func (t *Ticket) Close() { t.conn.close() }
