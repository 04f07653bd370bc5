package server

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// An event is what a client emitted. Its bytes last until its handler returns.
type event struct {
	name  string
	arg   []byte // checked JSON, or nil
	ackID int64

	attachments [][]byte
	missing     int // attachments yet to come
	size        int // of those so far
	dropped     bool
}

// A handler serves one event. It needs a client with any of the rights, or,
// with none, no admission at all.
type handler struct {
	needs rights
	serve func(*client, event)
}

var handlers = map[string]handler{
	"AUTHENTICATION":          {0, (*client).onAuthentication},
	"AUTHORIZATION_REQUEST":   {0, (*client).onAuthorizationRequest},
	"AUTHORIZATION_NEXT":      {0, signed((*Server).nextRequest, "AUTHORIZATION_NEXT_RESULT", "AUTHORIZATION_FAIL")},
	"AUTHORIZATION_DECIDE":    {0, signed((*Server).decideRequest, "AUTHORIZATION_DECIDE_RESULT", "AUTHORIZATION_FAIL")},
	"AUTH_MANAGEMENT_COMMAND": {0, signed((*Server).manage, "AUTH_MANAGEMENT_RESULT", "AUTH_MANAGEMENT_FAIL")},
	"QUIT":                    {0, (*client).onQuit},
	"PING":                    {allRights, (*client).onPing},
	"PRODUCER":                {mayProduce, (*client).onProducer},
	"PRODUCE":                 {mayProduce, (*client).onProduce},
	"PRODUCE_CHUNK":           {mayProduce, (*client).onProduceChunk},
	"CONSUMER":                {mayConsume, (*client).onConsumer},
	"SUBSCRIBE":               {mayConsume, (*client).onSubscribe},
	"UNSUBSCRIBE":             {mayConsume, (*client).onUnsubscribe},
	"ACK":                     {mayConsume, (*client).onAck},
}

// handleFrame acts on one Engine.IO packet. It keeps no reference to it.
func (c *client) handleFrame(frame []byte, binary bool) {
	c.input.Lock()
	defer c.input.Unlock()
	switch {
	case c.finished || c.dismissed.Load():
	case binary:
		c.handleAttachment(frame)
	case len(frame) == 0:
		c.fail(reasonMalformed, fmt.Errorf("%w: it is empty", sio.ErrMalformed))
	case frame[0] == sio.Pong:
		c.deliveries.countPong()
	case frame[0] == sio.Close:
		c.end(errLeft)
	case frame[0] == sio.Noop:
	default:
		if err := c.handlePacket(frame); err != nil {
			c.fail(reasonMalformed, err)
		}
	}
}

func (c *client) handlePacket(frame []byte) error {
	p, err := sio.Parse(frame)
	switch {
	case err != nil:
		return err
	case c.partial != nil:
		return fmt.Errorf("%w: an attachment is missing", sio.ErrMalformed)
	case p.Type == sio.Connect:
		c.connect(p.Namespace)
	case p.Namespace != "" || !c.isConnected.Load():
		return fmt.Errorf("%w: connect to the namespace / first", sio.ErrMalformed)
	case p.Type == sio.Disconnect:
		c.end(errLeft)
	case p.Type == sio.Event || p.Type == sio.BinaryEvent:
		return c.handleEvent(p)
	default:
		return fmt.Errorf("%w: the server asked for no answer", sio.ErrMalformed)
	}
	return nil
}

func (c *client) connect(namespace string) {
	if namespace != "" {
		c.send(fmt.Appendf(nil, `44%s,{"message":"Invalid namespace"}`, bytes.ToValidUTF8([]byte(namespace), nil)))
		return
	}
	if !c.isConnected.Swap(true) && !c.server.auth.policy.Load().enabled {
		if err := c.enter(credentials{}); err != nil {
			c.send(append([]byte("44"), encode(object{"message": err.Error()})...))
			c.end(err)
			return
		}
	}
	c.send(append([]byte("40"), encode(object{"sid": c.id})...))
}

// envelopeDepth allows for the object around a message.
func (c *client) envelopeDepth() int { return c.server.limits.MaxJSONDepth + 1 }

func (c *client) handleEvent(p sio.Packet) error {
	e := event{ackID: p.AckID, missing: p.Attachments}
	var err error
	if e.name, e.arg, err = p.Event(c.envelopeDepth()); errors.Is(err, sio.ErrTooDeep) {
		c.rejectJSON(err)
		e.dropped = true
	} else if err != nil {
		return err
	}
	if e.missing > maxAttachments && !e.dropped {
		c.reject(reasonSize, http.StatusRequestEntityTooLarge, fmt.Sprintf("A message may have %d binary attachments; join them, or send several messages", maxAttachments))
		e.dropped = true
	}
	if e.missing > 0 {
		c.partial = new(e)
		c.partial.arg = bytes.Clone(e.arg)
	} else if !e.dropped {
		c.dispatch(e)
	}
	return nil
}

func (c *client) handleAttachment(data []byte) {
	e := c.partial
	if e == nil {
		c.fail(reasonMalformed, fmt.Errorf("%w: no event announced this attachment", sio.ErrMalformed))
		return
	}
	if e.size += len(data); e.size > c.server.limits.MaxMessageSize && !e.dropped {
		c.rejectSize()
		e.dropped, e.attachments = true, nil
	}
	if !e.dropped {
		e.attachments = append(e.attachments, bytes.Clone(data))
	}
	if e.missing--; e.missing == 0 {
		if c.partial = nil; !e.dropped {
			c.dispatch(*e)
		}
	}
}

func (c *client) rejectJSON(err error) {
	if errors.Is(err, sio.ErrTooDeep) {
		c.reject(reasonDepth, http.StatusBadRequest, fmt.Sprintf("The JSON nests more than %d deep (max_json_depth)", c.server.limits.MaxJSONDepth))
	} else {
		c.reject(reasonMalformed, http.StatusBadRequest, err.Error())
	}
}

func (c *client) rejectSize() {
	c.reject(reasonSize, http.StatusRequestEntityTooLarge, fmt.Sprintf("The message is over %d bytes (max_message_size)", c.server.limits.MaxMessageSize))
}

// rejectCount tells the client that it has reached a limit on how many.
func (c *client) rejectCount(why reason, message string) {
	c.server.refused(why)
	c.emit("RATE_LIMITED", object{"code": http.StatusTooManyRequests, "reason": why, "message": message, "retry_after": 1})
}

func (c *client) dispatch(e event) {
	h, known := handlers[e.name]
	if !known {
		c.log.Debug("event ignored", zap.String("event", e.name[:min(len(e.name), 64)]))
		return
	}
	if h.needs != 0 && !c.authorize(e.name, h.needs) {
		return
	}
	// An object may come as a string that holds its JSON.
	if text, ok := sio.String(e.arg); ok && e.name != "UNSUBSCRIBE" && bytes.HasPrefix(bytes.TrimSpace([]byte(text)), []byte("{")) {
		e.arg = []byte(text)
		if err := sio.Check(e.arg, c.envelopeDepth()); err != nil {
			c.rejectJSON(err)
			return
		}
	}
	h.serve(c, e)
}

// authorize answers for a client that may not send the event. One that has not
// tried to log in is first judged for the default realm.
func (c *client) authorize(name string, needs rights) bool {
	if c.access == nil && !c.triedLogin {
		p := c.server.auth.policy.Load()
		for _, role := range []Role{"", RoleConsumer, RoleProducer} {
			creds := credentials{Role: string(role)}
			if _, err := p.judge(creds); err == nil && (role == "" || roleRights[role] == needs) && c.enter(creds) == nil {
				break
			}
		}
	}
	switch {
	case c.access == nil:
		c.server.refused(reasonCredentials)
		c.refuseLogin(refuse(http.StatusUnauthorized, "Authentication required before %s", name))
	case !c.access.may(needs):
		c.server.refused(reasonRole)
		c.refuseLogin(refuse(http.StatusForbidden, "Role '%s' is not allowed to send %s", c.access.role, name))
	default:
		return true
	}
	return false
}

func (c *client) refuseLogin(err error) {
	c.emit("AUTH_FAIL", object{"code": statusOf(err), "message": err.Error()})
}

func (c *client) enter(creds credentials) error {
	g, err := c.admit(creds)
	if err == nil {
		c.access, c.session = g, g.realm.broker.Connect("", nil)
		c.trusted.Store(true)
	}
	return err
}

func (c *client) onAuthentication(e event) {
	var creds credentials
	var err error
	switch {
	case !c.server.auth.policy.Load().enabled:
	case c.access != nil:
		err = refuse(http.StatusForbidden, "Already authenticated")
	case json.Unmarshal(e.arg, &creds) != nil:
		err = refuse(http.StatusUnauthorized, "token, realm, role and key must be strings")
	case creds.Token != "":
		err = c.enter(credentials{Token: creds.Token}) // it sets the realm and the role
	default:
		err = c.enter(creds)
	}
	if c.triedLogin = true; err != nil {
		c.refuseLogin(err)
		return
	}
	c.emit("AUTH_OK", c.access.verdict.identity)
}

func (c *client) onQuit(e event) {
	if id, _ := sio.String(e.arg); id == c.id {
		c.end(errExpelled)
	}
}

// onPing answers once all that the client sent before has been handled and
// stored. What could not be has had its ERROR by then.
func (c *client) onPing(e event) {
	if e.ackID == sio.NoAck {
		return
	}
	var err error
	if c.storing.Wait(); c.settled {
		err = c.access.realm.broker.Sync(c.life)
	} else if c.subscribed {
		err = c.access.realm.broker.SyncDefined(c.life)
	}
	if c.settled, c.subscribed = false, false; err != nil {
		c.reportUnstored(err)
	}
	reply := []byte{'{'}
	for key, value := range sio.Members(e.arg) {
		if name := string(key); name != "pong" && name != "timestamp" {
			reply = append(append(append(sio.AppendString(reply, name), ':'), value...), ',')
		}
	}
	c.answer(e, fmt.Sprintf(`%s"pong":"PONG","timestamp":%s}`, reply, encode(isoTime(time.Now()))))
}

func (c *client) onAck(e event) {
	var id string
	for key, value := range sio.Members(e.arg) {
		if name := string(key); id == "" && (name == "msgId" || name == "msg_id" || name == "id") {
			id, _ = sio.String(value)
		}
	}
	if err := c.deliveries.acknowledge(id); err != nil {
		c.emit("ACK_FAIL", failure(err))
		c.answer(e, failure(err))
		return
	}
	c.settled = true
	reply := append(sio.AppendString([]byte(`{"ok":true,"msgId":`), id), '}')
	c.send(sio.AppendEvent(make([]byte, 0, len(reply)+16), sio.NoAck, "ACK_OK", reply))
	c.answer(e, json.RawMessage(reply))
}
