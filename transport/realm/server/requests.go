package server

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/messaging"
)

// Anyone may ask for access, so requests are bounded and kept in memory only.
const (
	maxRequestsPerRealm  = 256
	maxRequestsPerClient = 16
	maxChallengeSize     = 4 << 10
	requestLife          = 24 * time.Hour
)

// A request asks for a token to be accepted.
type request struct {
	ID     string `json:"request_id"`
	Status string `json:"status"`
	knownToken
	TokenHash         string          `json:"client_token_hash"`
	ChallengeResponse json.RawMessage `json:"challenge_response"`
	CreatedAt         isoTime         `json:"created_at"`
	DecidedAt         *isoTime        `json:"decided_at"`
	DecisionReason    *string         `json:"decision_reason"`

	applicant *applicant
}

// An applicant is a client's link to its requests, which may outlive it.
type applicant struct {
	client  *client // nil once it has left
	pending int
}

type requests struct {
	mu      sync.Mutex // also guards applicants
	pending []*request // oldest first
}

// remove drops the pending requests that match, and those that are too old.
func (rs *requests) remove(match func(*request) bool) {
	rs.pending = slices.DeleteFunc(rs.pending, func(r *request) bool {
		if !match(r) && time.Since(time.Time(r.CreatedAt)) < requestLife {
			return false
		}
		if r.applicant.pending--; r.applicant.pending == 0 && r.applicant.client != nil {
			r.applicant.client.awaitAdmission(r.applicant.client.server.limits.AuthTimeout)
		}
		return true
	})
}

func (rs *requests) expire() { rs.remove(func(*request) bool { return false }) }

func (rs *requests) forget(a *applicant) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	a.client = nil
}

func (c *client) onAuthorizationRequest(e event) {
	name, reply := "AUTHORIZATION_REQUEST_OK", object{"ok": true, "status": "pending"}
	r, err := c.server.parseRequest(e.arg)
	if err == nil {
		err = c.submit(r)
	}
	if err != nil {
		name, reply = "AUTHORIZATION_REQUEST_FAIL", failure(err)
	} else {
		reply["request_id"] = r.ID
	}
	c.emit(name, reply)
	c.answer(e, reply)
}

func (s *Server) parseRequest(arg []byte) (*request, error) {
	var asked struct {
		knownToken
		Token     string          `json:"client_token"`
		Challenge json.RawMessage `json:"challenge_response"`
	}
	if json.Unmarshal(arg, &asked) != nil || asked.Realm == "" || asked.ClientID == "" || asked.Token == "" {
		return nil, refuse(http.StatusBadRequest, "A request needs the strings realm, client_id and client_token")
	}
	asked.Role, asked.ClientName = cmp.Or(asked.Role, RoleBoth), cmp.Or(asked.ClientName, asked.ClientID)
	if err := s.auth.policy.Load().checkGrantable(asked.knownToken); err != nil {
		return nil, err
	}
	if len(asked.Challenge) > maxChallengeSize {
		return nil, refuse(http.StatusBadRequest, "challenge_response may have %d bytes", maxChallengeSize)
	}
	return &request{
		ID: "authreq-" + rand.Text(), Status: "pending", knownToken: asked.knownToken,
		TokenHash: hashOf(asked.Token), ChallengeResponse: asked.Challenge, CreatedAt: isoTime(time.Now()),
	}, nil
}

func (p *policy) checkGrantable(t knownToken) error {
	switch _, configured := p.realms[t.Realm]; {
	case !configured:
		return errNoRealm(http.StatusBadRequest, t.Realm)
	case t.Role == RoleAdmin:
		return refuse(http.StatusBadRequest, "Role admin is given only in the server's configuration; use manager")
	case max(len(t.ClientID), len(t.ClientName)) > messaging.MaxNameSize:
		return refuse(http.StatusBadRequest, "client_id and client_name may have %d bytes", messaging.MaxNameSize)
	}
	if err := t.check(); err != nil {
		return refuse(http.StatusBadRequest, "%v", err)
	}
	return nil
}

// submit files r, and lets c stay unadmitted to hear the decision.
func (c *client) submit(r *request) error {
	rs := &c.server.requests
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if c.applicant == nil {
		c.applicant = &applicant{client: c}
	}
	if c.applicant.pending >= maxRequestsPerClient {
		return refuse(http.StatusTooManyRequests, "This connection already has %d pending requests", maxRequestsPerClient)
	}
	inRealm := 0
	rs.remove(func(old *request) bool { return old.Realm == r.Realm && old.ClientID == r.ClientID })
	for _, other := range rs.pending {
		if other.Realm == r.Realm {
			inRealm++
		}
	}
	if inRealm >= maxRequestsPerRealm {
		return refuse(http.StatusTooManyRequests, "Realm '%s' already has %d pending requests; a manager must decide some", r.Realm, maxRequestsPerRealm)
	}
	r.applicant = c.applicant
	r.applicant.pending++
	rs.pending = append(rs.pending, r)
	c.awaitAdmission(requestLife)
	c.log.Info("access requested", zap.String("realm", r.Realm), zap.String("client_id", r.ClientID), zap.String("request", r.ID))
	return nil
}

// pendingRequests returns copies of the requests that by may decide, oldest
// first, in one realm or, if it is empty, in any.
func (s *Server) pendingRequests(by signer, realm string) ([]request, error) {
	if realm != "" && !by.manages(realm) {
		return nil, errNotManager(realm)
	}
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	s.requests.expire()
	list := []request{}
	for _, r := range s.requests.pending {
		if by.manages(r.Realm) && (realm == "" || realm == r.Realm) {
			list = append(list, *r)
		}
	}
	return list, nil
}

func (s *Server) nextRequest(by signer, cmd command) (object, error) {
	list, err := s.pendingRequests(by, cmd.Realm)
	if len(list) == 0 {
		return object{"request": nil}, err
	}
	return object{"request": list[0]}, nil
}

func (s *Server) listRequests(by signer, cmd command) (object, error) {
	list, err := s.pendingRequests(by, cmd.Realm)
	return object{"requests": list}, err
}

func (s *Server) decideRequest(by signer, cmd command) (object, error) {
	if cmd.Approved == nil {
		return nil, refuse(http.StatusBadRequest, "approved must be true or false")
	}
	rs := &s.requests
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.expire()
	isIt := func(r *request) bool { return r.ID == cmd.RequestID && by.manages(r.Realm) }
	i := slices.IndexFunc(rs.pending, isIt)
	if i < 0 {
		return nil, refuse(http.StatusNotFound, "No such request is pending")
	}
	r := *rs.pending[i]
	if r.DecidedAt = new(isoTime(time.Now())); cmd.Reason != "" {
		r.DecisionReason = &cmd.Reason
	}
	r.Status = "rejected"
	event, news := "AUTHORIZATION_REJECTED", object{"request_id": r.ID, "reason": r.DecisionReason}
	if *cmd.Approved {
		r.Status, r.Role = "approved", cmp.Or(cmd.Role, r.Role)
		if err := s.acceptToken(r.TokenHash, r.knownToken); err != nil {
			return nil, err
		}
		event, news = "AUTHORIZATION_APPROVED", object{"request_id": r.ID, "realm": r.Realm, "role": r.Role}
	}
	if c := r.applicant.client; c != nil {
		c.emit(event, news)
	}
	rs.remove(isIt)
	return object{"request": r}, nil
}

func (s *Server) acceptToken(hash string, t knownToken) error {
	return s.auth.change(func(p *policy) (changes, error) {
		if known, ok := p.tokens[hash]; ok && (known.configured || known.identity != t.identity) || p.revoked[hash] {
			return nil, refuse(http.StatusConflict, "The token is already in use or was revoked; the client needs a new one")
		}
		return changes{approvedKey + hash: encode(t)}, p.checkGrantable(t)
	})
}
